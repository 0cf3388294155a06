// What a copy engine must pass before it carries data: an odd copy through each of its channels.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/copy_engine.hpp"
#include "tilewire/kernels/copy.hpp"

namespace tilewire {

// A kernel. It holds the memory that the engine writes, so it must last until the engine stops.
class SelfTest {
 public:
  explicit SelfTest(const tw_copy_view& view) : view_(view) {
    for (size_t i = 0; i < source_.size(); ++i) source_[i] = static_cast<uint8_t>(i + 1);
  }

  template <class Core>
  kernels::Step step(Core& core) {
    for (; submitted_ < CopyEngine::kChannels; ++submitted_) {
      const kernels::Copy copy{&targets_[submitted_][kMargin], &source_[submitted_], kBytes};
      if (!kernels::CopyChannel(view_, submitted_).submit(core, copy, events_[submitted_])) {
        return kernels::Step::kBlocked;
      }
    }
    for (; ended_ < CopyEngine::kChannels; ++ended_) {
      if (!events_[ended_].done(core)) return kernels::Step::kBlocked;
    }
    return kernels::Step::kDone;
  }

  // The first channel whose copy has not ended.
  [[nodiscard]] uint32_t unanswered() const { return ended_; }

  // The first channel that wrote anything but its bytes.
  [[nodiscard]] std::optional<uint32_t> miscopied() const {
    for (uint32_t channel = 0; channel < CopyEngine::kChannels; ++channel) {
      Target expected{};
      std::copy_n(&source_[channel], kBytes, &expected[kMargin]);
      if (targets_[channel] != expected) return channel;
    }
    return std::nullopt;
  }

 private:
  static constexpr size_t kMargin = 3;
  static constexpr size_t kBytes = 101;
  using Target = std::array<uint8_t, 2 * kernels::kLineBytes>;

  tw_copy_view view_;
  std::array<uint8_t, CopyEngine::kChannels + kBytes> source_{};
  std::array<Target, CopyEngine::kChannels> targets_{};
  std::array<kernels::CopyEvent, CopyEngine::kChannels> events_{};
  uint32_t submitted_ = 0;
  uint32_t ended_ = 0;
};

}  // namespace tilewire
