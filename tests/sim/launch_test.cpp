// Users' kernels, on both devices.
#include <unistd.h>

#include <thread>

#include "script.hpp"
#include "support/exchange.hpp"
#include "support/expect.hpp"
#include "support/sim.hpp"
#include "tilewire/kernels/exchange.hpp"

namespace tilewire::test {
namespace {

class Launch : public testing::TestWithParam<const char*> {
 protected:
  static JobOptions device() { return {.environment = {{"TILEWIRE_DEVICE", GetParam()}}}; }
};
INSTANTIATE_TEST_SUITE_P(Devices, Launch, testing::Values("cpu", "sim"),
                         [](const auto& info) { return std::string(info.param); });

// Each core leaves its rank's number in the shared block. The leader adds them up, and sends the
// total to every rank in an exchange.
template <class Link>
class Census {
 public:
  struct Args {
    uint64_t* totals;  // out: by rank
    uint32_t* cores;   // out
  };

  template <class Core, class Given>
  Census(Core& core, const Link& link, const Given& args, void* shared)
      : args_{args.totals, args.cores}, shared_(shared), exchange_(core, link) {
    core.store(number(core.index()), uint64_t{link.rank()} + 1);
    core.write_back(number(core.index()), sizeof(uint64_t));
  }

  template <class Core>
  Step step(Core& core) {
    if (!exchange_.advance(core, [&] { return compose(core); })) return Step::kBlocked;
    if (core.index() != 0) return Step::kDone;
    for (uint32_t rank = 0; rank < exchange_.link().size(); ++rank) {
      core.copy(args_.totals + rank, exchange_.template body<uint64_t>(core, rank),
                sizeof(uint64_t));
    }
    core.drain();
    core.store(args_.cores, core.count());
    core.write_back(args_.cores, sizeof(uint32_t));
    return Step::kDone;
  }

 private:
  [[nodiscard]] uint64_t* number(uint32_t index) const {
    return kernels::at<uint64_t>(shared_, index * kernels::kLineBytes);
  }

  template <class Core>
  kernels::Notice compose(Core& core) {
    uint64_t total = 0;
    for (uint32_t index = 0; index < core.count(); ++index) {
      core.invalidate(number(index), sizeof(uint64_t));
      total += core.load(number(index));
    }
    core.store(static_cast<uint64_t*>(core.scratch()), total);
    return {1, core.scratch(), sizeof(total)};
  }

  Args args_;
  void* shared_;
  kernels::Exchange<Link> exchange_;
};

TEST_P(Launch, ThreadsShareScratchAndExchangesWithTheLibrarysKernels) {
  for (const int ranks : {1, 3}) {
    run_ranks(ranks, device(), [](Rank& self) {
      for (const int wanted : {1, 5}) {
        std::vector<uint64_t> totals(self.size);
        uint32_t cores = 0;
        launch<Census>(self.comm, Census<host::Link>::Args{totals.data(), &cores},
                       {.cores = wanted, .scratch_bytes = 8, .shared_bytes = 8});
        const tw_comm_info info = self.comm.info();
        EXPECT_EQ(cores,
                  info.device == std::string("sim") ? wanted : std::min(wanted, info.threads));
        for (int rank = 0; rank < self.size; ++rank) EXPECT_EQ(totals[rank], cores * (rank + 1));
        expect_usable(self.comm);
      }
    });
  }
}

TEST_P(Launch, BadArgumentsAndOtherNamesFailEveryRankBeforeAnythingRuns) {
  run_ranks(2, device(), [](Rank& self) {
    const Window window = self.comm.window(0);
    const auto body = [](auto& /*core*/, const KernelWindow& /*w*/) {
      ADD_FAILURE() << "it ran";
      return Step::kDone;
    };
    const auto with = [&](const LaunchOptions& options) {
      run_script(self.comm, window, body, self.rank == 1 ? options : LaunchOptions{});
    };
    EXPECT_FAILS(with({.name = "other"}), TW_MISMATCH, "rank 1 called launch(\"other\")");
    EXPECT_FAILS(with({.name = nullptr}), TW_INVALID_ARGUMENT, "name is NULL");
    EXPECT_FAILS(with({.cores = 0}), TW_INVALID_ARGUMENT, "cores is 0");
    EXPECT_FAILS(with({.cores = 1025}), TW_INVALID_ARGUMENT, "cores is 1025");
    EXPECT_FAILS(with({.scratch_bytes = SIZE_MAX}), TW_INVALID_ARGUMENT, "scratch_bytes");
    EXPECT_FAILS(tw_launch(self.comm.handle(), nullptr), TW_INVALID_ARGUMENT, "kernel is NULL");
    expect_usable(self.comm);
  });
}

// Only the last core waits, so on a CPU with threads to spare the leader has finished.
constexpr auto kAwaitsRankOne = [](auto& core, const KernelWindow& w) {
  return core.index() + 1 != core.count() || w.arrived(core, 1, 0, 1) ? Step::kDone
                                                                      : Step::kBlocked;
};

TEST_P(Launch, ThreadsThatWaitForeverTimeOut) {
  JobOptions options = device();
  options.timeout = 500ms;
  options.environment["TILEWIRE_THREADS"] = "2";
  for (const int cores : {1, 2}) {
    run_ranks(2, options, [cores](Rank& self) {
      const Window window = self.comm.window(0);
      EXPECT_FAILS(run_script(self.comm, window, kAwaitsRankOne, {.cores = cores}), TW_TIMEOUT,
                   "timed out");
    });
  }
}

TEST_P(Launch, ThreadsThatWaitForAPeerWhichDiesLoseIt) {
  JobOptions options = device();
  options.environment["TILEWIRE_THREADS"] = "2";
  for (const int cores : {1, 2}) {
    run_ranks(2, options, [cores](Rank& self) {
      const Window window = self.comm.window(0);
      const auto body = [](auto& core, const KernelWindow& w) {
        if (w.rank() == 1 && core.index() == 0) {
          std::this_thread::sleep_for(50ms);
          die();
        }
        return kAwaitsRankOne(core, w);
      };
      EXPECT_FAILS(run_script(self.comm, window, body, {.cores = cores}), TW_PEER_LOST,
                   "rank 1 is lost");
    });
  }
}

TEST(Guards, AUsersWaitForASignalMatters) {
  const auto body = [](Rank& self) {
    const Window window = self.comm.window(2 * sizeof(int));
    const int number = 7;
    int got = 0;
    run_script(self.comm, window, [&, sent = false](auto& core, const KernelWindow& w) mutable {
      if (!std::exchange(sent, true)) {
        w.put(core, 1 - w.rank(), 0, &number, sizeof(number));
        w.signal(core, 1 - w.rank(), 0);
      }
      if (!w.arrived(core, 1 - w.rank(), 0, 1)) return Step::kBlocked;
      core.invalidate(w.data(w.rank()), sizeof(int));
      got = core.load(w.data<int>(w.rank()));
      return Step::kDone;
    });
    EXPECT_EQ(got, number);
  };
  EXPECT_EQ(expect_every_guard_matters({{2, body}}, {"launch_test.cpp", "link.hpp"}).size(), 3);
}

TEST(Guards, DroppingOneThatIsNeverMetIsPointedOut) {
  Job job(2, on_sim(0, {{"TILEWIRE_SIM_DROP", "wait@nowhere.hpp:1"}}), [](Rank& self) {
    self.comm.barrier();
    self.comm.close();
    _exit(1);  // so that its output is kept
  });
  EXPECT_TRUE(contains(job.failures(), "no rank met wait@nowhere.hpp:1"));
}

}  // namespace
}  // namespace tilewire::test
