// All that the library needs of NVIDIA's driver. The module implements it, and is loaded on first
// use, so that nothing else depends on the driver. Every call may throw a Failure.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "devices/cuda/call.hpp"
#include "tilewire/cuda/frame.hpp"

namespace tilewire::cuda {

using Uuid = std::array<char, 16>;

// One rank's hold on a GPU. Destroying it waits for the GPU.
class Card {
 public:
  struct Facts {
    int index;
    Uuid uuid;
    uint32_t sms;
    size_t memory_bytes;
  };
  struct Peer {
    int descriptor;
    Uuid uuid;
  };

  virtual ~Card() = default;

  [[nodiscard]] virtual const Facts& facts() const = 0;

  // Once each, in this order. `bytes` is a multiple of 2 MiB.
  virtual void create_arena(size_t bytes) = 0;
  // Returns a new descriptor.
  virtual int export_arena() = 0;
  // Maps all ranks' arenas side by side.
  virtual char* map_arenas(std::span<const Peer> peers, uint32_t rank) = 0;
  // Host memory that kernels reach at the same address.
  virtual void* pin(size_t bytes) = 0;
  // Waits for the GPU, stores `value`, and lets go of the peers' arenas.
  virtual void retire(uint32_t* word, uint32_t value) noexcept = 0;

  // Whether kernels can use this address, as memory of this GPU.
  [[nodiscard]] virtual bool holds(uintptr_t address) = 0;

  [[nodiscard]] virtual void* function(Entry entry) const = 0;
  // Reads now, whatever the stream holds.
  virtual void download(void* target, const void* source, size_t bytes) = 0;

  // The rest is on the current stream, which at first is the card's own.

  virtual void set_stream(void* stream) = 0;
  // The number of the capture that the stream is in, if any.
  [[nodiscard]] virtual std::optional<uint64_t> capture() = 0;
  // Calls `ended`, on a thread that may not use the driver, once that capture's graphs are gone.
  // If this fails, it calls `ended` too.
  virtual void follow_capture(void (*ended)(void*), void* context) = 0;

  virtual void launch(void* function, uint32_t blocks, size_t near_scratch, void** parameters) = 0;
  // A source in pageable memory has been read when this returns.
  virtual void copy(void* target, const void* source, size_t bytes) = 0;
  virtual void clear(void* target, size_t bytes) = 0;
  // Marks the end of what the stream holds, and asks whether the GPU has come that far.
  virtual void mark() = 0;
  [[nodiscard]] virtual bool reached_mark() = 0;
  virtual void finish_stream() = 0;
  // For all streams.
  virtual void synchronize() = 0;
};

class Driver {
 public:
  // Changes with this file, or any parameter of a kernel.
  static constexpr int kVersion = 1;
  static constexpr const char* kSymbol = "tilewire_cuda_driver";

  // Loads the module once. Fails with the reason if no GPU can be used.
  static Driver& get();

  [[nodiscard]] virtual int count() = 0;
  [[nodiscard]] virtual std::string name(int index) = 0;
  // The GPU of this thread's context.
  [[nodiscard]] virtual std::optional<int> current() = 0;
  [[nodiscard]] virtual std::unique_ptr<Card> open(int index) = 0;

 protected:
  ~Driver() = default;
};

}  // namespace tilewire::cuda
