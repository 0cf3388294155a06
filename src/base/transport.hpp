// The rest of a Network: what links, windows and a communicator's health need of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/network.hpp"

namespace tilewire {

// No call blocks or fails. What is sent to a peer that cannot be reached is lost, and `alarm` says
// so. Whatever changes an answer below also wakes this rank.
class Transport : public Network {
 public:
  // Past this backlog, whoever can wait should.
  static constexpr size_t kAmpleBytes = size_t{2} << 20;

  // A static string.
  [[nodiscard]] virtual const char* name() const = 0;

  // As a Link's. A put is copied, and with marks it may wait for the next other call to its peer.
  virtual void put(uint32_t peer, size_t offset, const void* source, size_t bytes) = 0;
  virtual void mark(uint32_t peer, size_t offset, uint64_t value) = 0;
  virtual void signal(uint32_t peer, size_t offset, uint64_t value) = 0;

  // Starts to copy out of the peer's arena, and returns a ticket.
  virtual uint64_t get(uint32_t peer, size_t offset, void* target, size_t bytes) = 0;
  // A ticket that is answered once all that has been sent to the peer has landed.
  virtual uint64_t confirm(uint32_t peer) = 0;
  // Tickets are answered in order.
  [[nodiscard]] virtual bool answered(uint32_t peer, uint64_t ticket) const = 0;
  // No answer will write to these bytes any more.
  virtual void forget(uint32_t peer, const void* target, size_t bytes) = 0;

  // Bytes that have not left this process yet, for one peer or for all.
  [[nodiscard]] virtual size_t backlog(uint32_t peer) const = 0;
  [[nodiscard]] virtual size_t backlog() const = 0;

  // A thread of the transport's does the polling, but rests while others do. This recalls it now,
  // rather than within 2 ms.
  virtual void hand_over() = 0;

  // All that this rank has sent to a peer has landed once the peer's received() reaches its sent().
  [[nodiscard]] virtual uint64_t sent(uint32_t peer) const = 0;
  [[nodiscard]] virtual uint64_t received(uint32_t peer) const = 0;

  // A descriptor that is readable after some peer has got a fault, until it is read.
  [[nodiscard]] virtual int alarm() const = 0;
  // Why the peer cannot be reached; or empty.
  [[nodiscard]] virtual std::string fault(uint32_t peer) const = 0;

  // Ends all traffic with a peer that has departed.
  virtual void drop(uint32_t peer) = 0;
  [[nodiscard]] virtual bool dropped(uint32_t peer) const = 0;
  // Drops every peer. When it returns, all loans are back and nothing more is written.
  virtual void halt() = 0;
};

}  // namespace tilewire
