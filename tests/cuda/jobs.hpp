// Jobs whose ranks share one GPU. A forked child cannot use its parent's CUDA, so only the jobs'
// processes may call it, and never a test's own.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "cuda/gpu.hpp"

namespace tilewire::test {

// The fixture of every test here: it skips, with the reason, where there is no GPU.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override;
};

// Short and small, so that a hang costs little and 8 ranks fit any card.
struct GpuOptions {
  std::chrono::milliseconds timeout = full() ? 60s : 10s;
  std::chrono::milliseconds deadline = full() ? 600s : 40s;
  size_t memory_limit = 256 * kMiB;
  int max_sms = 0;
  int (*interrupted)(void*) = nullptr;
};

// For the communicators that a job will make beyond its first.
std::vector<tw_unique_id> unique_ids(size_t count);
Comm join_on_gpu(const Rank& self, const tw_unique_id& id, const GpuOptions& options = {});

using GpuBody = std::function<void(Gpu&)>;

inline constexpr std::initializer_list<int> kAllSizes{1, 2, 3, 8};

// Runs a world of each of `sizes` in turn, all as threads of one process with one context.
void run_threads(const std::vector<int>& sizes, const GpuOptions& options, const GpuBody& body);
inline void run_threads(const std::vector<int>& sizes, const GpuBody& body) {
  run_threads(sizes, {}, body);
}

// The GPU runs processes in turns, so that an exchange takes milliseconds.
void run_processes(int size, const GpuOptions& options, const GpuBody& body);
inline void run_processes(int size, const GpuBody& body) { run_processes(size, {}, body); }

// What this rank is playing, for the report if an exception ends it. SCOPED_TRACE is gone by then.
void note_case(std::string description);

}  // namespace tilewire::test
