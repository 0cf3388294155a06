#include "comm/cpu_queue.hpp"

#include "comm/link.hpp"
#include "devices/cpu/core.hpp"

namespace tilewire {

using kernels::kNoWord;
using kernels::RemoteWrite;

static_assert(kNoWord == Network::kNoWord);

CpuQueue::CpuQueue(const Routes& routes, uint64_t position)
    : tail_(position), record_(position), head_(position), routes_(routes) {
  ring = [](Doorbell& self, uint32_t tail) { static_cast<CpuQueue&>(self).execute(tail); };
  assist = [](Doorbell& self) {
    auto& queue = static_cast<CpuQueue&>(self);
    if (queue.collect()) return true;
    if (queue.record_ == queue.head_) return false;
    const bool moved = queue.routes_.network->poll();
    return queue.collect() || moved;
  };
}

kernels::QueueView CpuQueue::view() {
  kernels::QueueView view{};
  view.ring = {.entries = entries_.data(),
               .doorbell = static_cast<Doorbell*>(this),
               .tail = &tail_,
               .record = &record_,
               .depth = kDepth,
               .skew = 0};
  return view;
}

void CpuQueue::check(const RemoteWrite& write) const {
  const kernels::DirectLink& link = routes_.link;
  const auto refuse = [&](const std::string& reason) {
    fail(TW_DEVICE_FAULT, "rank {} posted a write of {} bytes to offset {} of rank {}, but {}",
         link.rank(), write.bytes, write.offset, write.peer, reason);
  };
  const size_t room = link.direct(1, 0) - link.direct(0, 0);
  const auto fits = [room](size_t offset, size_t bytes) {
    return bytes == 0 || (offset <= room && bytes <= room - offset);
  };
  if (write.peer >= link.size()) refuse(fmt::format("there are {} ranks", link.size()));
  if (!fits(write.offset, write.bytes)) refuse(fmt::format("an arena has {} bytes", room));
  if (write.word != kNoWord &&
      (!fits(write.word, sizeof(uint64_t)) || write.word % sizeof(uint64_t) != 0)) {
    refuse(fmt::format("its word at {} is outside that arena, or not aligned", write.word));
  }
  const auto own = reinterpret_cast<uintptr_t>(link.direct(link.rank(), 0));
  if (!fits(reinterpret_cast<uintptr_t>(write.source) - own, write.bytes)) {
    refuse("its source is outside this rank's arena. Use tw_alloc or a window");
  }
}

void CpuQueue::execute(uint32_t tail) {
  const Link link(routes_.link);
  for (; static_cast<uint32_t>(head_) != tail; ++head_) {
    const RemoteWrite& write = entries_[head_ % kDepth];
    try {
      check(write);
    } catch (const Failure& fault) {
      routes_.fail(fault);  // The entry is never done, so its kernel waits, and is stopped.
      break;
    }
    if (routes_.network != nullptr && routes_.network->reaches(write.peer)) {
      Loan& loan = loans_[head_ % kDepth];
      loan.out.store(true, std::memory_order_relaxed);  // The network orders it.
      routes_.network->lend(
          {write.peer, write.offset, write.source, write.bytes, write.word, write.value}, loan);
      continue;
    }
    cpu::Core::copy(link.direct(write.peer, write.offset), write.source, write.bytes);
    if (write.word == kNoWord) continue;
    // Pairs with the acquire of whoever waits on this word.
    cpu::Core::release(link.direct<uint64_t>(write.peer, write.word), write.value);
    link.wake(link, {write.peer, write.peer + 1});
  }
  collect();
}

// Raises the record over the entries whose sources are free.
bool CpuQueue::collect() {
  uint64_t record = record_;
  // Acquire: pairs with the release in take_back.
  while (record != head_ && !loans_[record % kDepth].out.load(std::memory_order_acquire)) ++record;
  if (record == record_) return false;
  cpu::Core::release(&record_, record);  // Pairs with kernels::finished.
  return true;
}

}  // namespace tilewire
