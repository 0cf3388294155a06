// The generated failure matrix: records the driver calls of a good run, then fails each in turn.
#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "fake_cuda/play.hpp"
#include "support/expect.hpp"

namespace tilewire::test {
namespace {

// A rank does nothing for its peers after a collective call has failed, so that one which is left
// waiting times out. After a local call has, it aborts, as a program must.
template <class Calls>
auto locally(const Gpu& gpu, const Calls& calls) {
  try {
    return calls();
  } catch (const Error&) {
    gpu.comm.abort();
    throw;
  }
}

ExpertParallel make_layer(const Gpu& gpu, const Layer& layer) {
  return locally(gpu, [&] { return ExpertParallel(gpu.comm, layer.options()); });
}

Play make_play(Gpu& gpu, const ExpertParallel& ep, const Layer& layer, const Style& style) {
  return locally(gpu, [&] { return Play(gpu, ep, Round(layer, 0, gpu.size, kTokens), style); });
}

void finish(const Gpu& gpu, const Play& play) {
  locally(gpu, [&] { gpu.comm.synchronize(); });
  play.check();
}

void start(Gpu& gpu) { gpu.comm = init(gpu.options()); }

void rounds(Gpu& gpu) {
  locally(gpu, [&] { gpu.use(gpu.new_stream()); });
  for (const Layer& layer : {kWaits, kEnqueues}) {
    const ExpertParallel ep = make_layer(gpu, layer);
    Play play = make_play(gpu, ep, layer,
                          {.layout = layer.max_tokens == 0 ? Layout::kColumnMajor : Layout{}});
    play.dispatch();
    locally(gpu, [&] { play.combine(); });  // It may fail after the peers' have finished.
    finish(gpu, play);
  }
}

void graph(Gpu& gpu) {
  const ExpertParallel ep = make_layer(gpu, kEnqueues);
  Play play = make_play(gpu, ep, kEnqueues, {});
  gpu.stream = gpu.new_stream();
  const auto capture = [&] {
    gpu.use(gpu.stream);
    play.both();
  };
  locally(gpu, [&] { return Graph(gpu, capture); }).replay();
  finish(gpu, play);
}

void window(Gpu& gpu) {
  const Window window = gpu.comm.window(8);
  auto* source = static_cast<int*>(gpu.allocate(sizeof(int)));
  *static_cast<int*>(fake::contents(source)) = gpu.rank;
  locally(gpu, [&] {
    window.put_signal(1 - gpu.rank, 0, source, sizeof(int));
    window.wait(1 - gpu.rank, 1);
  });
  EXPECT_EQ(*static_cast<int*>(fake::contents(window.data())), 1 - gpu.rank);
}

void split(Gpu& gpu) {
  Comm part = gpu.comm.split(0);
  EXPECT_EQ(part.size(), gpu.size);
}

struct Scenario {
  const char* name;
  void (*calls)(Gpu&);
};

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << scenario.name;
}

struct Variant {
  const char* name;
  std::vector<int> gpus;
  bool on_all;
  CUresult result;
  tw_status status;
  const char* text;
};

// These release something, or ask what has a safe answer anyway. So does all of closing.
bool may_be_ignored(const std::string& function) {
  return function.ends_with("Release") || function == "cuCtxGetDevice" ||
         function == "cuStreamIsCapturing";
}

class Matrix {
 public:
  Matrix(const Scenario& scenario, const Variant& variant)
      : scenario_(scenario), variant_(variant) {}

  // Returns the number of cases: every `stride`-th call's.
  int run(size_t stride) {
    const Shared<std::array<char, 16 * kKiB>> text;
    run_on_gpus(rig(), [&](Gpu& gpu) {
      EXPECT_EQ(play(gpu, {}), std::nullopt);
      if (gpu.rank == 1) fmt::format_to(text->data(), "{}", fmt::join(fake::thread().calls, " "));
    });
    std::istringstream words(text->data());
    const std::vector<std::string> calls{std::istream_iterator<std::string>(words), {}};
    EXPECT_FALSE(calls.empty());
    int cases = 0;
    for (size_t at = 0; at < calls.size() && !testing::Test::HasFailure(); at += stride, ++cases) {
      const auto nth = static_cast<int>(std::count(calls.data(), &calls[at] + 1, calls[at]));
      const std::string failures =
          failures_on_gpus(rig(), [&](Gpu& gpu) { fail(gpu, {calls[at], nth, variant_.result}); });
      EXPECT_TRUE(failures.empty())
          << variant_.name << ": call " << nth << " of " << calls[at] << "\n"
          << failures;
    }
    return cases;
  }

 private:
  [[nodiscard]] Rig rig() const {
    return {.gpus = variant_.gpus, .machine = {.sms = 2}, .join = false};
  }

  // Returns the first error. Only the start's scenario includes the calls of closing.
  std::optional<Error> play(Gpu& gpu, const fake::Sabotage& sabotage) const {
    if (scenario_.calls != start) gpu.join(gpu.options());
    fake::thread() = {.sabotage = sabotage, .calls = {}, .last_launch = {}};
    std::optional<Error> error;
    try {
      scenario_.calls(gpu);
      gpu.comm.barrier();
    } catch (const Error& thrown) {
      error = thrown;
    }
    struck() = !sabotage.function.empty() && fake::thread().sabotage.nth <= 0;
    gpu.meet();
    fake::settle();
    fake::thread().watched = scenario_.calls == start;
    EXPECT_OK(STATUS_OF(gpu.comm.close()));
    return error;
  }

  void fail(Gpu& gpu, const fake::Sabotage& sabotage) const {
    const std::optional<Error> error =
        play(gpu, gpu.rank == 1 || variant_.on_all ? sabotage : fake::Sabotage{});
    if (error) {
      EXPECT_NE(error->status(), TW_TIMEOUT) << error->what();
      // With no other cause about, the rank that has the fault says what the driver said.
      if (gpu.rank == 1 && !variant_.on_all) {
        EXPECT_PRED2(contains, error->what(), variant_.text);
        // A driver that does not start counts as absent, whatever it says.
        const bool starting =
            contains(error->what(), "start the") || contains(error->what(), "count");
        EXPECT_TRUE(error->status() == variant_.status || starting) << error->what();
      } else {
        EXPECT_TRUE(contains(error->what(), variant_.text) || contains(error->what(), "rank "))
            << error->what();
      }
    } else if (struck() && scenario_.calls != window && scenario_.calls != split) {
      EXPECT_PRED1(may_be_ignored, sabotage.function);  // Those two end with destructors.
    }
    fake::thread() = {};
    gpu.meet();
    fake::revive();
    gpu.meet();
    gpu.join(gpu.options(1));  // This has a self-test.
    if (full()) expect_usable(gpu);
  }

  // Whether this thread's sabotage came before closing.
  static bool& struck() {
    thread_local bool struck = false;
    return struck;
  }

  const Scenario& scenario_;
  const Variant& variant_;
};

using FakeGpuFailure = testing::TestWithParam<Scenario>;

TEST_P(FakeGpuFailure, OfAnyDriverCallIsClearLeavesNoOneWaitingAndLeaksNothing) {
  const std::array variants{Variant{"on one rank", kApart, false, CUDA_ERROR_UNKNOWN,
                                    TW_SYSTEM_ERROR, "CUDA_ERROR_UNKNOWN"},
                            Variant{"on one sibling", kTogether, false, CUDA_ERROR_OUT_OF_MEMORY,
                                    TW_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
                            Variant{"on all ranks", kApart, true, CUDA_ERROR_UNKNOWN,
                                    TW_SYSTEM_ERROR, "CUDA_ERROR_UNKNOWN"},
                            Variant{"for good", kApart, false, CUDA_ERROR_ILLEGAL_ADDRESS,
                                    TW_DEVICE_FAULT, "CUDA_ERROR_ILLEGAL_ADDRESS"}};
  int cases = 0;
  for (const Variant& variant : variants) {
    cases += Matrix(GetParam(), variant).run(full() || &variant == variants.data() ? 1 : 11);
  }
  fmt::print("{} cases\n", cases);
}

INSTANTIATE_TEST_SUITE_P(In, FakeGpuFailure,
                         testing::Values(Scenario{"Start", start}, Scenario{"Rounds", rounds},
                                         Scenario{"Graph", graph}, Scenario{"Window", window},
                                         Scenario{"Split", split}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tilewire::test
