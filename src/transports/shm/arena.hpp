// A rank's shared memory, cut into reference-counted blocks that are recycled with no system call.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/fork.hpp"
#include "base/log.hpp"
#include "transports/shm/extents.hpp"
#include "transports/shm/segment.hpp"

namespace tilewire::shm {

class Arena;

// A shared reference to part of an arena, which it keeps alive.
class Block {
 public:
  Block() = default;
  Block(const Block& other) noexcept : record_(other.record_) {
    // Relaxed: `other` already holds a reference.
    if (record_ != nullptr) record_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Block(Block&& other) noexcept : record_(std::exchange(other.record_, nullptr)) {}
  Block& operator=(Block other) noexcept {
    std::swap(record_, other.record_);
    return *this;
  }
  ~Block() {
    // Acquire and release: pairs with itself, so the last holder recycles after every other's use.
    if (record_ != nullptr && record_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      recycle();
    }
  }

  explicit operator bool() const { return record_ != nullptr; }
  [[nodiscard]] char* data() const { return record_->data; }
  [[nodiscard]] size_t offset() const { return record_ == nullptr ? 0 : record_->extent.offset; }
  [[nodiscard]] size_t bytes() const { return record_ == nullptr ? 0 : record_->extent.bytes; }

  // Whether this is the only reference. Acquire: pairs with the release in the destructor.
  [[nodiscard]] bool unique() const {
    return record_->references.load(std::memory_order_acquire) == 1;
  }

  // Gives back all but the first `bytes`. For the sole holder.
  void shrink(size_t bytes);
  // The same, but the rest becomes a block of its own; an empty one if there is no rest.
  Block split(size_t bytes);

  // For a block that a peer may use for ever: it keeps its contents, and is never recycled.
  void abandon() const { record_->abandoned = true; }

 private:
  friend class Arena;

  struct Record {
    std::atomic<uint32_t> references{0};
    bool abandoned = false;
    char* data = nullptr;
    Extent extent;
    Arena* arena = nullptr;
  };

  explicit Block(Record* record) : record_(record) {}
  void recycle() noexcept;

  Record* record_ = nullptr;
};

class Arena : public std::enable_shared_from_this<Arena> {
 public:
  struct Usage {
    size_t used_bytes;
    size_t cached_bytes;
    uint64_t grow_count;
  };

  // The first `head_bytes` get their pages now, and are never handed out.
  Arena(Fd segment, Mapping mapping, size_t head_bytes, size_t cache_limit, Log log);
  // Over memory that is all there, and that the arena never touches, such as a device's.
  Arena(std::shared_ptr<void> owner, std::span<char> memory, size_t head_bytes, Log log);

  // Line-aligned, never empty, and backed by pages.
  Block allocate(size_t bytes);

  // For a size that is not known yet: the largest cached block, to be shrunk later. An arena that
  // cannot grow gives half of it.
  Block allocate_largest();

  // Makes the cache hold a block of `bytes`, and lets it keep that much.
  void reserve(size_t bytes);

  void trim();
  // From now on, memory goes back to the system as soon as it is free.
  void stop_caching();

  [[nodiscard]] Usage usage() const;

  // The offset of `[begin, end)`, if it lies in this arena.
  [[nodiscard]] std::optional<size_t> offset_of(uintptr_t begin, uintptr_t end) const {
    const auto base = reinterpret_cast<uintptr_t>(memory_.data());
    if (begin < base || end > base + memory_.size()) return std::nullopt;
    return begin - base;
  }

 private:
  friend class Block;

  // These need the mutex.
  Extent find(size_t bytes);
  void grow(size_t bytes);
  Block take(Extent extent);
  Block describe(Extent extent);
  void give_back(Extent extent) noexcept;
  void trim_to(size_t limit) noexcept;

  Fd segment_;
  Mapping mapping_;
  std::shared_ptr<void> owner_;  // in place of those two
  std::span<char> memory_;
  Log log_;

  mutable std::mutex mutex_;
  Extents cached_;  // free, with pages
  Extents vacant_;  // free whole chunks, with none
  size_t cache_limit_;
  size_t used_bytes_ = 0;
  uint64_t grow_count_ = 0;
  std::deque<Block::Record> records_;
  std::vector<Block::Record*> spare_records_;
  std::shared_ptr<Arena> held_by_blocks_;  // this, while any block lives
};

}  // namespace tilewire::shm
