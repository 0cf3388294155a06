// Checks the messages that come to a rank, and carries them out in each source's order.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "transports/ucx/library.hpp"
#include "transports/ucx/module/message.hpp"

namespace tilewire::ucx {

// For one thread at a time, but for the two counts.
class Receiver {
 public:
  class Owner {
   public:
    virtual void answer(uint32_t peer, const char* source, size_t bytes) = 0;
    // Starts to bring the data of a rendezvous, and calls fetched() when it has, perhaps at once.
    virtual void fetch(uint32_t peer, void* rendezvous, char* target, size_t bytes) = 0;
    virtual void decline(void* rendezvous) = 0;
    // The peer has sent a message that is not valid, and none of it was carried out.
    virtual void refuse(uint32_t peer) = 0;

   protected:
    ~Owner() = default;
  };

  Receiver(Owner& owner, const Digest& key, const Landing& landing, uint32_t ranks)
      : owner_(owner), key_(key), landing_(landing), sources_(ranks) {}

  // `data` is the bytes themselves, or for a `rendezvous` what fetch() needs. True if that is kept,
  // for a later fetch() or decline().
  bool receive(std::span<const std::byte> raw, void* data, size_t bytes, bool rendezvous) {
    Header header;
    if (raw.size() < header.bytes() || raw.size() > sizeof(Header)) return false;
    std::memcpy(static_cast<void*>(&header), raw.data(), raw.size());
    if (!has_key(header) || header.source >= sources_.size()) return false;
    Source& source = sources_[header.source];
    if (source.closed) return false;
    const uint64_t next = received(header.source);
    if (raw.size() != header.bytes() || !valid(header, bytes, rendezvous) || header.number < next ||
        source.held.contains(header.number)) {
      owner_.refuse(header.source);
      return false;
    }
    const char* payload = static_cast<const char*>(data);
    if (rendezvous) {
      source.held[header.number] = {header, {}, data};
    } else if (header.number != next) {
      source.held[header.number] = {header, {payload, payload + bytes}, nullptr};
    } else {
      carry_out(header, 0, payload);
    }
    catch_up(header.source);
    return rendezvous;
  }

  void fetched(uint32_t peer) {
    Source& source = sources_[peer];
    source.fetching = false;
    if (source.closed) return;
    carry_out(source.held.extract(source.held.begin()).mapped().header, 1, nullptr);
    catch_up(peer);
  }

  // Comes before each kGet is sent, and returns its ticket.
  uint64_t expect(uint32_t peer, char* target, size_t bytes) {
    sources_[peer].awaited.emplace_back(target, bytes);
    return answers(peer) + sources_[peer].awaited.size();
  }
  void forget(uint32_t peer, const char* begin, const char* end) {
    for (auto& [target, bytes] : sources_[peer].awaited) {
      if (!std::less()(target, begin) && std::less()(target, end)) target = nullptr;
    }
  }

  // Ignores the peer from now on.
  void close(uint32_t peer) {
    sources_[peer].closed = true;
    for (const auto& [number, held] : std::exchange(sources_[peer].held, {})) {
      if (held.rendezvous != nullptr) owner_.decline(held.rendezvous);
    }
  }

  // Acquire, in both: pairs with the release in count, which follows the writes.
  [[nodiscard]] uint64_t received(uint32_t peer) const {
    return sources_[peer].received.load(std::memory_order_acquire);
  }
  [[nodiscard]] uint64_t answers(uint32_t peer) const {
    return sources_[peer].answers.load(std::memory_order_acquire);
  }

 private:
  // A message that came early, or whose data has yet to come.
  struct Held {
    Header header;
    std::vector<char> data;
    void* rendezvous = nullptr;
  };

  struct Source {
    std::atomic<uint64_t> received{0};
    std::atomic<uint64_t> answers{0};
    std::map<uint64_t, Held> held;  // by number
    std::vector<std::pair<char*, size_t>> awaited;
    bool fetching = false;
    bool closed = false;
  };

  static void count(std::atomic<uint64_t>& counter) {
    // Release: see received. There is one writer at a time.
    counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  // Takes the same time wherever the keys differ.
  [[nodiscard]] bool has_key(const Header& header) const {
    unsigned difference = 0;
    for (size_t i = 0; i < key_.size(); ++i) difference |= key_[i] ^ header.key[i];
    return difference == 0;
  }

  [[nodiscard]] bool within(uint64_t offset, size_t bytes) const {
    const size_t end = landing_.arena.size();
    return bytes == 0 ||
           (offset >= landing_.first_offset && offset <= end && bytes <= end - offset);
  }

  [[nodiscard]] bool valid(const Header& header, size_t bytes, bool rendezvous) const {
    const Operation& first = header.operations[0];
    if (header.count == 0 || (rendezvous && (first.verb != Verb::kPut || first.bytes != bytes))) {
      return false;
    }
    size_t used = 0;
    for (const Operation& operation : std::span(header.operations).first(header.count)) {
      const auto [verb, length, offset, value] = operation;
      if (verb > Verb::kAnswer || length > kMostDataBytes) return false;
      if (verb == Verb::kPut || verb == Verb::kAnswer) used += length;
      if (verb == Verb::kMark || verb == Verb::kSignal) {
        if (offset % sizeof(value) != 0 || !within(offset, sizeof(value))) return false;
      } else if (verb != Verb::kAnswer && !within(offset, length)) {
        return false;
      }
    }
    return used == bytes;
  }

  void catch_up(uint32_t peer) {
    Source& source = sources_[peer];
    while (!source.held.empty() && !source.fetching &&
           source.held.begin()->first == received(peer)) {
      if (Held& first = source.held.begin()->second; first.rendezvous != nullptr) {
        const Operation& put = first.header.operations[0];
        source.fetching = true;
        owner_.fetch(peer, std::exchange(first.rendezvous, nullptr), at(put), put.bytes);
      } else {
        const auto node = source.held.extract(source.held.begin());
        carry_out(node.mapped().header, 0, node.mapped().data.data());
      }
    }
  }

  [[nodiscard]] char* at(const Operation& operation) const {
    return landing_.arena.data() + std::min<size_t>(operation.offset, landing_.arena.size());
  }

  void carry_out(const Header& header, uint32_t first, const char* data) {
    bool wakes = false;
    for (uint32_t i = first; i < header.count; ++i) {
      const Operation& operation = header.operations[i];
      switch (operation.verb) {
        case Verb::kPut:
          std::copy_n(data, operation.bytes, at(operation));
          data += operation.bytes;
          break;
        case Verb::kSignal:
          wakes = true;
          [[fallthrough]];
        case Verb::kMark:
          // Release: pairs with the acquire of whoever waits on this word.
          __atomic_store_n(reinterpret_cast<uint64_t*>(at(operation)), operation.value,
                           __ATOMIC_RELEASE);
          break;
        case Verb::kGet:
          owner_.answer(header.source, at(operation), operation.bytes);
          break;
        case Verb::kAnswer:
          if (!take_answer(sources_[header.source], data, operation.bytes)) {
            owner_.refuse(header.source);
            return;
          }
          data += operation.bytes;
          wakes = true;
      }
    }
    count(sources_[header.source].received);
    if (!wakes) return;
    Bell::fence();
    landing_.bell->ring();
  }

  static bool take_answer(Source& source, const char* data, size_t bytes) {
    if (source.awaited.empty() || source.awaited.front().second != bytes) return false;
    if (char* target = source.awaited.front().first) std::copy_n(data, bytes, target);
    source.awaited.erase(source.awaited.begin());
    count(source.answers);
    return true;
  }

  Owner& owner_;
  Digest key_;
  Landing landing_;
  std::vector<Source> sources_;
};

}  // namespace tilewire::ucx
