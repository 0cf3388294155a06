// One rank's hold on the GPU: its communicator, its stream, and memory that is not the library's.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>

#include "support/job.hpp"

namespace tilewire::test {

// Throws if the CUDA runtime's `call` has failed.
void must(cudaError_t result, const char* call);

// Non-blocking, so that the default stream orders nothing by accident.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(handle_); }

  [[nodiscard]] cudaStream_t handle() const { return handle_; }

 private:
  cudaStream_t handle_ = nullptr;
};

using DeviceBytes = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

class Gpu {
 public:
  // Gives `joined` a stream of its own.
  Gpu(Rank& member, Comm joined);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] bool is_last() const { return rank == size - 1; }
  // Of all ranks of the job, whichever communicator this has.
  void meet() const { self.meet(); }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  // Moves the library's calls and those below to `stream`.
  void use(cudaStream_t stream);

  // Recycled in stream order: cudaFree would wait for the whole GPU, and so hide a missing order.
  [[nodiscard]] DeviceBytes allocate(size_t bytes);

  // These wait for the stream, without asking the library.
  void wait() const;
  void upload(void* target, const void* source, size_t bytes) const;
  void download(void* target, const void* source, size_t bytes) const;

  // These only enqueue.
  void copy(void* target, const void* source, size_t bytes) const;
  void scribble(void* target, size_t bytes) const;
  void on_host(std::function<void()> function) const;

  Rank& self;
  Comm comm;
  const int rank;
  const int size;

 private:
  Stream own_stream_;
  cudaStream_t stream_ = nullptr;
  std::multimap<size_t, std::byte*> spare_;
};

// Holds back what is enqueued behind it, until it is destroyed. It gives way after some seconds, so
// that a call which wrongly waits for the stream fails a test and does not hang it.
class Gate {
 public:
  explicit Gate(const Gpu& gpu);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { *open_ = true; }

  [[nodiscard]] bool holds() const { return !*open_; }

 private:
  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace tilewire::test
