#include "cuda/gpu.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tilewire::test {
namespace {

// Below the communicators' timeout.
constexpr auto kLongestHold = 3s;

}  // namespace

void must(cudaError_t result, const char* call) {
  if (result != cudaSuccess) {
    throw std::runtime_error(fmt::format("{}: {}", call, cudaGetErrorString(result)));
  }
}

Stream::Stream() {
  must(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
}

Gpu::Gpu(Rank& member, Comm joined)
    : self(member), comm(std::move(joined)), rank(comm.rank()), size(comm.size()) {
  use(own_stream_.handle());
}

Gpu::~Gpu() {
  comm.reset();  // While its stream exists.
  for (const auto& [bytes, data] : spare_) cudaFree(data);
}

void Gpu::use(cudaStream_t stream) {
  comm.set_stream(stream);
  stream_ = stream;
}

DeviceBytes Gpu::allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = nullptr;
  if (const auto fit = spare_.lower_bound(bytes); fit != spare_.end() && fit->first <= 4 * bytes) {
    std::tie(bytes, data) = *fit;
    spare_.erase(fit);
  } else {
    must(cudaMalloc(&data, bytes), "cudaMalloc");
  }
  return {static_cast<std::byte*>(data),
          [this, bytes](std::byte* freed) { spare_.emplace(bytes, freed); }};
}

void Gpu::wait() const { must(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

// A copy of pageable memory on a busy stream could wait inside the driver, and stall other threads.
void Gpu::upload(void* target, const void* source, size_t bytes) const {
  wait();
  copy(target, source, bytes);
  wait();
}

void Gpu::download(void* target, const void* source, size_t bytes) const {
  upload(target, source, bytes);  // The addresses give the direction.
}

void Gpu::copy(void* target, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  must(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
}

void Gpu::scribble(void* target, size_t bytes) const {
  if (bytes != 0) must(cudaMemsetAsync(target, 0xff, bytes, stream_), "cudaMemsetAsync");
}

void Gpu::on_host(std::function<void()> function) const {
  using Function = std::function<void()>;
  const auto run = [](void* owned) {
    (*std::unique_ptr<Function>(static_cast<Function*>(owned)))();
  };
  must(cudaLaunchHostFunc(stream_, run, new Function(std::move(function))), "cudaLaunchHostFunc");
}

Gate::Gate(const Gpu& gpu) {
  gpu.on_host([open = open_, limit = Clock::now() + kLongestHold] {
    await([&] { return *open || Clock::now() > limit; });
    *open = true;
  });
}

}  // namespace tilewire::test
