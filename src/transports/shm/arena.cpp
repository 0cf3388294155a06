#include "transports/shm/arena.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "tilewire/kernels/core.hpp"

namespace tilewire::shm {
namespace {

using kernels::round_up;

// Two lines, because CPUs fetch lines in pairs and neighbouring blocks may have different writers.
constexpr size_t kGrain = 2 * kernels::kLineBytes;

// Routing makes sizes wander, so growth adds a 16th: the next, slightly larger batch then fits.
constexpr size_t kHeadroomDivisor = 16;

size_t block_bytes(size_t bytes) { return round_up(std::max<size_t>(bytes, 1), kGrain); }

}  // namespace

void Block::shrink(size_t bytes) {
  Extent& extent = record_->extent;
  bytes = block_bytes(bytes);
  const std::scoped_lock lock(record_->arena->mutex_);
  record_->arena->give_back({extent.offset + bytes, extent.bytes - bytes});
  extent.bytes = bytes;
}

Block Block::split(size_t bytes) {
  Extent& extent = record_->extent;
  bytes = block_bytes(bytes);
  if (bytes == extent.bytes) return {};
  const std::scoped_lock lock(record_->arena->mutex_);
  Block rest = record_->arena->describe({extent.offset + bytes, extent.bytes - bytes});
  extent.bytes = bytes;
  return rest;
}

void Block::recycle() noexcept {
  Arena& arena = *record_->arena;
  std::shared_ptr<Arena> last_hold;  // Outlives the lock.
  const std::scoped_lock lock(arena.mutex_);
  if (!std::exchange(record_->abandoned, false)) arena.give_back(record_->extent);
  arena.spare_records_.push_back(record_);
  if (arena.spare_records_.size() == arena.records_.size()) last_hold.swap(arena.held_by_blocks_);
}

Arena::Arena(Fd segment, Mapping mapping, size_t head_bytes, size_t cache_limit, Log log)
    : segment_(std::move(segment)),
      mapping_(std::move(mapping)),
      memory_(mapping_.data(), mapping_.bytes()),
      log_(log),
      cache_limit_(cache_limit) {
  const size_t head = block_bytes(head_bytes);
  const size_t backed = round_up(head, kChunkBytes);
  reserve_pages(segment_, mapping_, 0, backed);
  cached_.add({head, backed - head});
  vacant_.add({backed, memory_.size() - backed});
}

Arena::Arena(std::shared_ptr<void> owner, std::span<char> memory, size_t head_bytes, Log log)
    : owner_(std::move(owner)), memory_(memory), log_(log), cache_limit_(memory.size()) {
  const size_t head = block_bytes(head_bytes);
  cached_.add({head, memory.size() - head});
}

Block Arena::allocate(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return take(find(bytes));
}

Block Arena::allocate_largest() {
  const std::scoped_lock lock(mutex_);
  Extent extent = cached_.bytes() == 0 ? find(0) : cached_.largest();
  if (owner_) extent.bytes = block_bytes(extent.bytes / 2);
  return take(extent);
}

void Arena::reserve(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  find(bytes);
  cache_limit_ = std::max(cache_limit_, cached_.bytes());
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  trim_to(0);
}

void Arena::stop_caching() {
  const std::scoped_lock lock(mutex_);
  cache_limit_ = 0;
  trim_to(0);
}

Arena::Usage Arena::usage() const {
  const std::scoped_lock lock(mutex_);
  return {used_bytes_, cached_.bytes(), grow_count_};
}

Extent Arena::find(size_t bytes) {
  if (bytes > memory_.size()) {
    fail(TW_OUT_OF_MEMORY,
         "needs {} bytes of shared memory, but the limit is {} (see "
         "TILEWIRE_MEMORY_LIMIT)",
         bytes, memory_.size());
  }
  bytes = block_bytes(bytes);
  if (cached_.largest().bytes < bytes) grow(bytes);
  return {cached_.best_fit(bytes).offset, bytes};
}

void Arena::grow(size_t bytes) {
  // A second try follows a trim: cached chunks may be what separates two vacant ranges.
  for (const bool trimmed : {false, true}) {
    for (const Extent vacant : vacant_.by_size()) {
      const size_t missing = bytes - cached_.ending_at(vacant.offset).bytes;
      if (missing > vacant.bytes) continue;
      const size_t wanted = round_up(missing + (bytes / kHeadroomDivisor), kChunkBytes);
      const Extent fresh{vacant.offset, std::min(wanted, vacant.bytes)};
      reserve_pages(segment_, mapping_, fresh.offset, fresh.bytes);
      vacant_.remove(fresh);
      cached_.add(fresh);
      ++grow_count_;
      log_(LogLevel::kDebug, "took {} MiB from the system for a block of {} bytes",
           fresh.bytes >> 20, bytes);
      return;
    }
    if (!trimmed) trim_to(0);
  }
  fail(TW_OUT_OF_MEMORY,
       "needs {} more bytes of shared memory, but {} of {} are in use; drop "
       "earlier results or raise TILEWIRE_MEMORY_LIMIT",
       bytes, used_bytes_, memory_.size());
}

Block Arena::take(Extent extent) {
  Block block = describe(extent);
  cached_.remove(extent);
  used_bytes_ += extent.bytes;
  return block;
}

Block Arena::describe(Extent extent) {
  if (spare_records_.empty()) {
    // Makes room now for all that freeing can need, so that freeing cannot fail.
    const size_t count = records_.size() + 1;
    if (spare_records_.capacity() < count) spare_records_.reserve(2 * count);
    cached_.reserve(2 * (count + 2));
    vacant_.reserve(count + 2);
    spare_records_.push_back(&records_.emplace_back());
  }
  if (!held_by_blocks_) held_by_blocks_ = shared_from_this();
  Block::Record* record = spare_records_.back();
  spare_records_.pop_back();
  record->references.store(1, std::memory_order_relaxed);  // No other thread has it yet.
  record->data = memory_.data() + extent.offset;
  record->extent = extent;
  record->arena = this;
  return Block(record);
}

void Arena::give_back(Extent extent) noexcept {
  used_bytes_ -= extent.bytes;
  cached_.add(extent);
  if (cached_.bytes() > cache_limit_) trim_to(cache_limit_);
}

void Arena::trim_to(size_t limit) noexcept {
  if (owner_) return;
  // Largest first. Only whole chunks can go back.
  for (size_t index = cached_.by_size().size(); index != 0 && cached_.bytes() > limit;) {
    const Extent extent = cached_.by_size()[--index];
    if (extent.bytes < kChunkBytes) return;
    const size_t begin = round_up(extent.offset, kChunkBytes);
    const size_t end = extent.end() / kChunkBytes * kChunkBytes;
    if (begin >= end) continue;
    const size_t bytes = std::min(end - begin, round_up(cached_.bytes() - limit, kChunkBytes));
    release_pages(segment_, end - bytes, bytes);
    cached_.remove({end - bytes, bytes});
    vacant_.add({end - bytes, bytes});
    index = cached_.by_size().size();
  }
}

}  // namespace tilewire::shm
