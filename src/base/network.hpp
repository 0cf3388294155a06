// What carries bytes to the arenas of ranks on other hosts. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilewire {

// All that one rank sends to one peer lands in the order of the calls.
class Network {
 public:
  static constexpr size_t kNoWord = SIZE_MAX;

  // Copies `bytes`, which may be 0, to `offset` in the peer's arena, and then sets the control word
  // at `word` to `value` and wakes the peer.
  struct Write {
    uint32_t peer = 0;
    size_t offset = 0;
    const void* source = nullptr;
    size_t bytes = 0;
    size_t word = kNoWord;
    uint64_t value = 0;
  };

  class Lender {
   public:
    // The source is free again, whether or not it arrived. Comes once for each lend(), in no
    // certain order, on any thread, perhaps within that call. It must not call the network, which
    // then wakes this rank.
    virtual void take_back() noexcept = 0;

   protected:
    ~Lender() = default;
  };

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  // Whether `peer` is on another host.
  [[nodiscard]] virtual bool reaches(uint32_t peer) const = 0;

  // Starts a write straight from its source. Never blocks.
  virtual void lend(const Write& write, Lender& lender) = 0;

  // Sends and receives what it can at once. False if there was nothing to do.
  virtual bool poll() = 0;
};

}  // namespace tilewire
