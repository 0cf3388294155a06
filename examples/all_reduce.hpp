// An all-reduce written as a kernel: the same code runs on CPU threads, simulated cores and GPUs.
#pragma once

#include <tilewire/kernels/window.hpp>

namespace example {

namespace kernels = tilewire::kernels;

// The array goes in parts, each with a signal of its own, so ranks may differ in their cores.
inline constexpr uint32_t kParts = 4;
inline constexpr size_t kPartLength = 1000;
inline constexpr size_t kPartBytes = kPartLength * sizeof(float);

struct Args {
  tw_window_view window;  // has room for every rank's array
  float* values;
  uint64_t round;  // from 1
};

template <class Link>
class AllReduce {
 public:
  template <class Core>
  TW_FN AllReduce(Core& core, const Link& link, const Args& args, void* /*shared*/)
      : args_(args), window_(link, args.window), parts_(kernels::share(core, {0, kParts})) {
    // The window is free: a launch begins only when all ranks have ended the one before.
    for (uint32_t part = parts_.begin; part < parts_.end; ++part) {
      for (uint32_t peer = 0; peer < window_.size(); ++peer) {
        window_.put(core, peer, offset(window_.rank(), part), values(part), kPartBytes);
        window_.signal(core, peer, part);
      }
    }
  }

  // Never blocks: it says that it is blocked, and is called again.
  template <class Core>
  TW_FN kernels::Step step(Core& core) {
    auto* terms = static_cast<tw_term*>(core.scratch());
    for (; parts_.begin < parts_.end; ++parts_.begin) {
      const uint32_t part = parts_.begin;
      for (uint32_t source = 0; source < window_.size(); ++source) {
        if (!window_.arrived(core, source, part, args_.round)) return kernels::Step::kBlocked;
        const char* theirs = window_.data(window_.rank()) + offset(source, part);
        core.store(terms + source, tw_term{theirs, 1.0F, TW_FLOAT32});
      }
      core.sum(values(part), TW_FLOAT32, terms, window_.size(), kPartLength, kernels::Use::kSoon);
    }
    core.drain();
    return kernels::Step::kDone;
  }

 private:
  TW_FN static size_t offset(size_t source, size_t part) {
    return (source * kParts + part) * kPartBytes;
  }
  [[nodiscard]] TW_FN float* values(size_t part) const {
    return args_.values + (part * kPartLength);
  }

  Args args_;
  kernels::Window<Link> window_;
  kernels::Range parts_;
};

}  // namespace example
