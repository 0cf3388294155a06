// The simulated copy engine: how hostile it is, what it reports, and that the ring needs each
// guard.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "script.hpp"
#include "support/expect.hpp"
#include "support/noise.hpp"
#include "support/sim.hpp"
#include "tilewire/kernels/copy.hpp"

namespace tilewire::test {
namespace {

using kernels::CopyChannel;
using kernels::CopyEvent;
using Format = kernels::Ascend950Format;

constexpr size_t kLineWords = kernels::kLineBytes / sizeof(uint64_t);

tw_copy_view start_engine(const Rank& self) {
  const tw_copy_engine_info info = self.comm.start_copy_engine();
  EXPECT_STREQ(info.engine, "sim") << info.reason;
  return info.view;
}

// What a core saw of two copies on two channels, by looking past the simulator.
struct Sightings {
  bool operator==(const Sightings&) const = default;

  int steps = 0;
  int first_to_end = -1;
  bool partial = false;
};

Sightings watch_two_copies(int seed) {
  static constexpr size_t kBytes = 1000;
  const Shared<Sightings> shared;
  run_ranks(1, on_sim(seed), [&](Rank& self) {
    const Window window = self.comm.window(3 * kBytes);
    std::fill_n(window.data<char>() + 2 * kBytes, kBytes, 1);
    const auto body = [view = start_engine(self), &seen = *shared,
                       events = std::array<CopyEvent, 2>()](auto& core, const auto& w) mutable {
      char* data = w.data(0);
      for (int i = 0; i < 2; ++i) {
        char* target = data + i * kBytes;
        if (seen.steps == 0) {
          EXPECT_TRUE(
              CopyChannel(view, i).submit(core, {target, data + 2 * kBytes, kBytes}, events[i]));
          EXPECT_EQ(std::count(target, target + kBytes, 1), 0);
        }
        seen.partial |= std::count(target, target + kBytes, 1) % kBytes != 0;
        if (events[i].done(core) && !events[1 - i].done(core)) seen.first_to_end = i;
      }
      ++seen.steps;
      return events[0].done(core) && events[1].done(core) ? Step::kDone : Step::kAdvanced;
    };
    run_script(self.comm, window, body);
  });
  return *shared;
}

TEST(SimEngine, DeliversLateInPiecesAndInAnyOrderOfChannelsAsTheSeedSays) {
  std::set<int> firsts;
  bool partial = false;
  const auto seen_all = [&] { return partial && firsts.contains(0) && firsts.contains(1); };
  for (int seed = 0; seed < 100 && !seen_all(); ++seed) {
    const Sightings seen = watch_two_copies(seed);
    EXPECT_EQ(watch_two_copies(seed), seen);
    firsts.insert(seen.first_to_end);
    partial |= seen.partial;
  }
  EXPECT_TRUE(seen_all());
}

// Runs `mistake(core, channel, data)` as a kernel's first step, and gives the engine time.
template <class Mistake, class... Parts>
void expect_fault(Mistake mistake, const Parts&... parts) {
  for (int seed = 0; seed < 4; ++seed) {
    run_ranks(1, on_sim(seed), [&](Rank& self) {
      const Window window = self.comm.window(256);
      const auto body = [mistake, channel = CopyChannel(start_engine(self), 5), started = false](
                            auto& core, const KernelWindow& w) mutable {
        if (!std::exchange(started, true)) mistake(core, channel, w.data<uint64_t>(0));
        return Step::kBlocked;
      };
      EXPECT_FAILS(run_script(self.comm, window, body), TW_DEVICE_FAULT, parts...);
      self.comm.close();
    });
  }
}

std::string here(int line) { return fmt::format("engine_test.cpp:{}", line); }

template <class Core>
void submit_word(Core& core, const CopyChannel& channel, uint64_t* data,
                 kernels::Place place = TW_HERE) {
  CopyEvent event;
  ASSERT_TRUE(channel.submit(core, {data + kLineWords, data, 8}, event, place));
}

TEST(SimEngine, ReportsADoorbellRungBeforeItsEntryWasWrittenBack) {
  const auto mistake = [](auto& core, const CopyChannel& channel, uint64_t* data) {
    const kernels::RingView& ring = channel.view()->ring;
    const kernels::RingWriter<Format::Entry> writer(core, ring);
    const auto entry = Format::data(*channel.view(), writer.position(), {data + 1, data, 8});
    core.store(static_cast<Format::Entry*>(ring.entries) + writer.slot(), entry);
    core.doorbell(ring.doorbell, (writer.slot() + 1) % ring.depth);
  };
  const int line = __LINE__ - 2;
  expect_fault(mistake, "rank 0, core 0 rings the doorbell of copy channel 5 at " + here(line),
               "stored at " + here(line - 1) + " has not been written back");
}

TEST(SimEngine, ReportsAMalformedEntry) {
  const auto mistake = [](auto& core, const CopyChannel& channel, uint64_t* data) {
    kernels::RingWriter<Format::Entry> writer(core, channel.view()->ring);
    auto entry = Format::data(*channel.view(), writer.position(), {data + 1, data, 8});
    entry.words[1] = 0;
    writer.push(core, entry);
    writer.publish(core, writer.slot());
  };
  const int line = __LINE__ - 2;
  expect_fault(mistake, here(line), "has kernel credit 0, not 254");
}

TEST(SimEngine, ReportsARingThatIsOverrunOrOverwritten) {
  for (const bool rings : {true, false}) {
    const auto mistake = [rings](auto& core, const CopyChannel& channel, uint64_t* data) {
      submit_word(core, channel, data);
      kernels::RingWriter<Format::Entry> writer(core, channel.view()->ring);
      for (uint32_t i = 0; i < writer.capacity(); ++i) {
        writer.push(core, Format::data(*channel.view(), writer.position(), {data + 1, data, 8}));
      }
      if (rings) writer.publish(core, writer.slot());
    };
    expect_fault(mistake, "copy channel 5", rings ? "overruns the ring" : "overwritten");
  }
}

TEST(SimEngine, ReportsASourceThatIsStillInTheCache) {
  const auto mistake = [](auto& core, const CopyChannel& channel, uint64_t* data) {
    core.store(data, uint64_t{1});
    submit_word(core, channel, data);
  };
  const int line = __LINE__ - 2;
  expect_fault(mistake, here(line), "source that the core wrote at " + here(line - 1));
}

TEST(SimEngine, ReportsALoadOfATargetBeforeItsCopyEnds) {
  const auto mistake = [](auto& core, const CopyChannel& channel, uint64_t* data) {
    submit_word(core, channel, data);
    std::ignore = core.load(data + kLineWords);
  };
  const int line = __LINE__ - 2;
  expect_fault(mistake, "stale read at " + here(line), "began to copy there at " + here(line - 1));
}

// Each core sends words to the next rank in more submissions than any ring holds, fetches them back
// in one batch, and loads them. The last core has no channel.
class RoundTrip {
 public:
  static constexpr uint32_t kCores = 3;
  static constexpr size_t kWords = 72;
  static constexpr size_t kBytes = size_t{3} * kCores * kWords * sizeof(uint64_t);

  explicit RoundTrip(const tw_copy_view& view) : view_{view.channels, kCores - 1} {}

  template <class Core>
  Step operator()(Core& core, const KernelWindow& w) {
    const CopyChannel channel(view_, core.index());
    uint64_t* out = w.data<uint64_t>(w.rank()) + size_t{3} * core.index() * kWords;
    uint64_t* back = out + kWords;
    uint64_t* away = w.data<uint64_t>((w.rank() + 1) % w.size()) + (3 * core.index() + 2) * kWords;
    const auto word = [&](size_t i) { return noise(w.rank(), core.index(), i); };

    if (!std::exchange(started_, true)) {
      for (size_t i = 0; i < kWords; ++i) core.store(out + i, word(i) + core.load(back + i));
      core.write_back(out, kWords * sizeof(uint64_t));
    }
    for (; sent_ < kWords; ++sent_) {
      if (!channel.submit(core, {away + sent_, out + sent_, 8}, event_)) return Step::kBlocked;
    }
    std::array<kernels::Copy, kWords> batch{};
    for (size_t i = 0; i < kWords; ++i) batch[i] = {back + i, away + i, 8};
    fetching_ = fetching_ || channel.submit(core, batch.data(), kWords, event_);
    if (!fetching_ || !event_.done(core)) return Step::kBlocked;
    core.invalidate(back, kWords * sizeof(uint64_t));
    for (size_t i = 0; i < kWords; ++i) EXPECT_EQ(core.load(back + i), word(i));
    return Step::kDone;
  }

 private:
  tw_copy_view view_;
  CopyEvent event_;
  size_t sent_ = 0;
  bool started_ = false;
  bool fetching_ = false;
};

void copy_from_kernels(Rank& self) {
  const Window window = self.comm.window(RoundTrip::kBytes);
  run_script(self.comm, window, RoundTrip(start_engine(self)), {.cores = RoundTrip::kCores});
}

void copy_from_the_host(Rank& self) {
  constexpr size_t kBytes = 200;
  start_engine(self);
  const Window window = self.comm.window(2 * kBytes);
  fill_pattern(window.data(), 1, kBytes);
  std::vector<tw_transfer> batch(kBytes);
  for (size_t i = 0; i < kBytes; ++i) batch[i] = {window.at(0, kBytes + i), window.at(0, i), 1};
  self.comm.copy(batch.data(), kBytes).wait();
  EXPECT_TRUE(has_pattern(window.data<char>() + kBytes, 1, kBytes));
}

TEST(SimEngine, FailsWithoutAnyOneWriteBackInvalidationDrainOrWaitOfTheRing) {
  const std::set<std::string> guards = expect_every_guard_matters(
      {{2, copy_from_kernels}, {1, copy_from_the_host}},
      {"copies.cpp", "copy.hpp", "copy_formats.hpp", "engine_test.cpp", "ring.hpp"});
  const auto count = [&](const char* prefix) {
    return std::ranges::count_if(guards, [&](const auto& one) { return one.starts_with(prefix); });
  };
  EXPECT_EQ(count("write_back@copy.hpp"), 2);          // data and completion entries
  EXPECT_EQ(count("write_back@copy_formats.hpp"), 1);  // the payload
  EXPECT_EQ(count("drain@copy.hpp"), 1);               // plain copies
  EXPECT_EQ(count("wait@engine_test.cpp"), 3);         // two credits and an event
  EXPECT_EQ(count("wait@copies.cpp"), 2);              // the host's credit and event
  EXPECT_EQ(count("write_back@engine_test.cpp") + count("invalidate@engine_test.cpp"), 2);
}

}  // namespace
}  // namespace tilewire::test
