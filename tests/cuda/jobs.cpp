#include "cuda/jobs.hpp"

#include <fmt/format.h>

#include <array>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

namespace tilewire::test {
namespace {

thread_local std::string current_case;

// Empty if there is one.
std::string why_no_gpu() {
  const Shared<std::array<char, 256>> reason;
  run_ranks(1, {.join = false}, [&](Rank&) {
    int devices = 0;
    const cudaError_t result = cudaGetDeviceCount(&devices);
    if (result == cudaSuccess) return;
    std::string_view(cudaGetErrorString(result)).copy(reason->data(), reason->size() - 1);
  });
  return reason->data();
}

JobOptions job_options(const GpuOptions& options) {
  // Streams that share a hardware queue can hold back a kernel that another is waiting for.
  return {.join = false,
          .deadline = options.deadline,
          .environment = {{"CUDA_DEVICE_MAX_CONNECTIONS", "32"}}};
}

void play(Rank& self, const GpuOptions& options, const GpuBody& body) {
  std::optional<Gpu> gpu;
  try {
    note_case("joining");
    must(cudaSetDevice(0), "cudaSetDevice");
    self.meet();  // No deadline runs while a peer makes its context.
    gpu.emplace(self, join_on_gpu(self, self.ids[0], options));
    note_case("the start of the test");
    body(*gpu);
    gpu->wait();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "exception: " << error.what() << "\nin or after " << current_case;
    die();  // Or the other threads would wait for this one until the deadline.
  }
}

void play_as_threads(int size, const GpuOptions& options, const GpuBody& body) {
  const std::array ids{unique_id(), unique_id(), unique_id()};
  std::atomic<int> arrivals = 0;
  const auto play_rank = [&](int rank) {
    SCOPED_TRACE(fmt::format("rank {} of {} threads", rank, size));
    Rank self{.rank = rank, .size = size, .ids = ids, .arrivals = &arrivals};
    play(self, options, [&](Gpu& gpu) {
      body(gpu);
      gpu.meet();  // Freeing memory waits for the GPU, and so for the peers' kernels.
    });
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(play_rank, rank);
}

}  // namespace

void OnGpu::SetUp() {
  static const std::string kReason = why_no_gpu();
  if (!kReason.empty()) GTEST_SKIP() << "no GPU: " << kReason;
}

std::vector<tw_unique_id> unique_ids(size_t count) {
  std::vector<tw_unique_id> ids(count);
  for (tw_unique_id& id : ids) id = unique_id();
  return ids;
}

Comm join_on_gpu(const Rank& self, const tw_unique_id& id, const GpuOptions& options) {
  auto joining = sized<tw_init_options>();
  joining.id = &id;
  joining.rank = self.rank;
  joining.size = self.size;
  joining.device = "cuda";
  joining.timeout_ms = options.timeout.count();
  joining.memory_limit = options.memory_limit;
  joining.max_sms = options.max_sms;
  joining.interrupted = options.interrupted;
  return init(joining);
}

void run_threads(const std::vector<int>& sizes, const GpuOptions& options, const GpuBody& body) {
  run_ranks(1, job_options(options), [&](Rank&) {
    for (const int size : sizes) play_as_threads(size, options, body);
  });
}

void run_processes(int size, const GpuOptions& options, const GpuBody& body) {
  run_ranks(size, job_options(options), [&](Rank& self) { play(self, options, body); });
}

void note_case(std::string description) { current_case = std::move(description); }

}  // namespace tilewire::test
