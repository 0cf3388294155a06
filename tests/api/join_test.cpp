// The ways in which ranks find each other, and how a bad attempt ends.
#include <unistd.h>

#include <cstring>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Join = RankCounts;
FOR_RANK_COUNTS(Join, 1, 2, 3, 8);

void expect_joined(const Comm& comm, const Rank& self) {
  EXPECT_EQ(comm.rank(), self.rank);
  EXPECT_EQ(comm.size(), self.size);
  expect_usable(comm, 1);
}

TEST_P(Join, ByAUniqueIdInWhateverOrderTheRanksArrive) {
  run_ranks(GetParam(), {.join = false}, [](Rank& self) {
    for (const int which : {1, 2}) {
      std::this_thread::sleep_for(10ms * (which == 1 ? self.rank : self.size - self.rank));
      expect_joined(self.join_another(which), self);
    }
  });
}

TEST_P(Join, ByTheEnvironmentAgainAndAgain) {
  const std::string token = "job " + std::to_string(getpid());
  run_ranks(GetParam(), {.join = false, .environment = {{"TILEWIRE_TOKEN", token}}},
            [](Rank& self) {
              set_variable("TILEWIRE_RANK", std::to_string(self.rank));
              set_variable("TILEWIRE_SIZE", std::to_string(self.size));
              const Comm first = init();
              for (int again = 0; again < 10; ++again) expect_joined(init(), self);
              expect_joined(first, self);
            });
}

struct Board {
  std::byte notes[8][4096];
};

TEST_P(Join, ByTheCallersAllGather) {
  const Shared<Board> board;
  run_ranks(GetParam(), {.join = false}, [&](Rank& self) {
    struct Context {
      Rank& self;
      Board& board;
      int calls = 0;
    } context{self, *board};
    auto options = sized<tw_init_options>();
    options.rank = self.rank;
    options.size = self.size;
    options.all_gather_context = &context;
    options.all_gather = [](void* untyped, const void* sent, void* received, size_t bytes) {
      auto& [me, shared, calls] = *static_cast<Context*>(untyped);
      ++calls;
      if (bytes > sizeof(shared.notes[0])) return 1;
      std::memcpy(shared.notes[me.rank], sent, bytes);
      me.meet();
      for (int rank = 0; rank < me.size; ++rank) {
        std::memcpy(static_cast<std::byte*>(received) + rank * bytes, shared.notes[rank], bytes);
      }
      return 0;
    };
    expect_joined(init(options), self);
    EXPECT_EQ(context.calls, 1);
  });
}

TEST_P(Join, AsThreadsOfOneProcess) {
  run_ranks(GetParam(), {.threads = true}, [](Rank& self) {
    expect_joined(self.comm, self);
    for (int number = 0; number < 40; ++number) expect_usable(self.comm, number);
    expect_usable(self.comm.split(self.rank % 2));
    const Window window = self.comm.window(sizeof(int));
    window.put_signal((self.rank + 1) % self.size, 0, &self.rank, sizeof(int));
    window.wait(TW_ANY_PEER, 1);
    EXPECT_EQ((*window.data<int>() + 1) % self.size, self.rank);
  });
}

TEST_P(Join, SeveralCommunicatorsThatThreadsUseAtOnce) {
  run_ranks(GetParam(), [](Rank& self) {
    const auto work = [&](int which) {
      const Comm comm = self.join_another(which);
      for (int number = 0; number < 30; ++number) expect_usable(comm, 100 * which + number);
    };
    std::jthread first(work, 1);
    std::jthread second(work, 2);
    for (int number = 0; number < 30; ++number) expect_usable(self.comm, number);
  });
}

TEST(Alone, IsAWorldOfOneWithTheTimeoutOfTheCallOrElseTheEnvironment) {
  run_ranks(1, {.join = false}, [](Rank& self) {
    tw_comm handle{};
    EXPECT_OK(tw_init(nullptr, &handle));
    const Comm comm(handle);
    expect_joined(comm, self);
    EXPECT_EQ(comm.info().timeout_ms, 60'000);
    set_variable("TILEWIRE_TIMEOUT", "2.5");
    EXPECT_EQ(init().info().timeout_ms, 2500);
    EXPECT_EQ(init(7ms).info().timeout_ms, 7);
  });
}

TEST(BadJoin, OptionsAreRefusedByName) {
  run_ranks(1, {.join = false}, [](Rank& self) {
    const tw_unique_id& id = self.ids[0];
    EXPECT_FAILS(init(id, 2, 2), TW_INVALID_ARGUMENT, "rank");
    EXPECT_FAILS(init(id, -1, 2), TW_INVALID_ARGUMENT, "rank");
    EXPECT_FAILS(init(id, 0, 0), TW_INVALID_ARGUMENT, "size");
    EXPECT_NE(STATUS_OF(init(id, 0, INT32_MAX, 100ms)), TW_OK);
    EXPECT_FAILS(init(id, 0, 1, -1ms), TW_INVALID_ARGUMENT, "timeout");
    EXPECT_FAILS(init(tw_unique_id{}, 0, 2, 100ms), TW_INVALID_ARGUMENT, "id");

    auto options = sized<tw_init_options>();
    options.size = 2;
    EXPECT_FAILS(init(options), TW_INVALID_ARGUMENT, "size");
    options.all_gather = [](void*, const void*, void*, size_t) { return 42; };
    EXPECT_NE(STATUS_OF(init(options)), TW_OK);
    EXPECT_PRED2(contains, tw_last_error(), "gather");
    options.id = &id;
    EXPECT_FAILS(init(options), TW_INVALID_ARGUMENT, "both");
  });
}

TEST(BadJoin, SettingsAreRefusedByName) {
  // The first variable of each is the one at fault.
  const std::vector<std::pair<const std::string, std::string>> environments[] = {
      {{"TILEWIRE_TIMEOUT", "soon"}},
      {{"TILEWIRE_TIMEOUT", "-1"}},
      {{"TILEWIRE_TIMEOUT", "nan"}},
      {{"TILEWIRE_TIMEOUT", "5 minutes"}},
      {{"TILEWIRE_TRANSPORT", "pigeon"}},
      {{"TILEWIRE_LOG", "loud"}},
      {{"TILEWIRE_RELAY", "sometimes"}},
      {{"TILEWIRE_THREADS", "-1"}},
      {{"TILEWIRE_THREADS", "1.5"}},
      {{"TILEWIRE_MEMORY_LIMIT", "12X"}},
      {{"TILEWIRE_MEMORY_LIMIT", "99999999999G"}},
      {{"TILEWIRE_CACHE_LIMIT", "-1M"}},
      {{"TILEWIRE_RANK", "first"}, {"TILEWIRE_SIZE", "2"}, {"TILEWIRE_TOKEN", "t"}},
      {{"TILEWIRE_RANK", "2"}, {"TILEWIRE_SIZE", "2"}, {"TILEWIRE_TOKEN", "t"}},
      {{"TILEWIRE_SIZE", "0"}, {"TILEWIRE_RANK", "0"}, {"TILEWIRE_TOKEN", "t"}},
      {{"TILEWIRE_SIZE", ""}, {"TILEWIRE_RANK", "0"}},
      {{"TILEWIRE_TOKEN", ""}, {"TILEWIRE_RANK", "0"}, {"TILEWIRE_SIZE", "2"}}};
  for (const auto& environment : environments) {
    run_ranks(1, {.join = false, .environment = {environment.begin(), environment.end()}},
              [&](Rank&) {
                EXPECT_FAILS(init(200ms), TW_INVALID_ARGUMENT, environment[0].first)
                    << "=" << environment[0].second;
              });
  }
}

// Each process joins as the rank and size at its index, and all must learn of the conflict.
void expect_conflict(const std::vector<std::pair<int, int>>& claims, const std::string& named) {
  run_ranks(static_cast<int>(claims.size()), {.join = false}, [&](Rank& self) {
    const std::pair<int, int> claim = claims[self.rank];
    self.meet();
    EXPECT_FAILS(init(self.ids[0], claim.first, claim.second, 5s), TW_MISMATCH, named);
  });
}

TEST(BadJoin, TwoProcessesThatClaimOneRankAreBothTold) {
  expect_conflict({{0, 3}, {1, 3}, {1, 3}}, "rank 1");
}

TEST(BadJoin, ASecondRankZeroIsToldAndTheFirstGoesOn) {
  const Flag refused;
  run_ranks(3, {.join = false}, [&](Rank& self) {
    if (self.rank == 2) await(refused);
    Comm comm;
    const auto join = [&] { comm = init(self.ids[0], self.rank / 2, 2); };
    const tw_status status = STATUS_OF(join());
    if (comm) {
      expect_usable(comm);
    } else {
      EXPECT_TRUE(failed(status, TW_INVALID_ARGUMENT, "another rank 0"));
      EXPECT_FALSE(refused->exchange(true));
    }
  });
}

TEST(BadJoin, RanksThatDisagreeOnTheSizeAreAllTold) {
  expect_conflict({{0, 2}, {1, 3}}, "3");
  expect_conflict({{0, 3}, {1, 2}}, "3");
}

TEST(BadJoin, RanksWithDifferentIdsNeverMeet) {
  run_ranks(2, {.join = false}, [](Rank& self) {
    EXPECT_FAILS(init(self.ids[1 + self.rank], self.rank, 2, 100ms), TW_TIMEOUT);
    self.meet();
    // The failure leaves nothing in the way of another attempt with the same id.
    expect_joined(self.join_another(), self);
  });
}

}  // namespace
}  // namespace tilewire::test
