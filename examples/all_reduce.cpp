// An all-reduce written as a kernel: the same code runs on CPU threads and on simulated cores.
//
//   tilewire run -n 3 -- ./all_reduce
//   TILEWIRE_DEVICE=sim tilewire run -n 3 -- ./all_reduce
#include <cstdio>
#include <cstdlib>
#include <tilewire/kernels/window.hpp>
#include <tilewire/launch.hpp>
#include <vector>

namespace {

namespace kernels = tilewire::kernels;

// The array goes in parts, each with a signal of its own, so ranks may differ in their cores.
constexpr uint32_t kParts = 4;
constexpr size_t kPartLength = 1000;
constexpr size_t kPartBytes = kPartLength * sizeof(float);

struct Args {
  tw_window_view window;  // has room for every rank's array
  float* values;
  uint64_t round;  // from 1
};

template <class Link>
class AllReduce {
 public:
  template <class Core>
  AllReduce(Core& core, const Link& link, const Args& args, void* /*shared*/)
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
  kernels::Step step(Core& core) {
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
  static size_t offset(size_t source, size_t part) { return (source * kParts + part) * kPartBytes; }
  [[nodiscard]] float* values(size_t part) const { return args_.values + (part * kPartLength); }

  Args args_;
  kernels::Window<Link> window_;
  kernels::Range parts_;
};

}  // namespace

int main() try {
  const tilewire::Comm comm = tilewire::init();
  const size_t rank = comm.rank();
  const size_t size = comm.size();
  const tilewire::Window window = comm.window(size * kParts * kPartBytes, kParts);
  tilewire::LaunchOptions options;
  options.name = "all-reduce";
  options.cores = kParts;
  options.scratch_bytes = size * sizeof(tw_term);

  bool right = true;
  std::vector<float> values(kParts * kPartLength);
  for (uint64_t round = 1; round <= 3; ++round) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((round * i) + rank);
    tilewire::launch<AllReduce>(comm, Args{window.view(), values.data(), round}, options);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t sum = (size * round * i) + (size * (size - 1) / 2);
      right = right && values[i] == static_cast<float>(sum);
    }
  }
  std::printf("rank %zu of %zu: the sums on %s are %s\n", rank, size, comm.info().device,
              right ? "right" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const tilewire::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
