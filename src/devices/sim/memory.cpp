#include "devices/sim/memory.hpp"

#include <algorithm>

namespace tilewire::sim {
namespace {

// These bound the cost of a launch.
constexpr size_t kMostLoadedPages = 64;
constexpr size_t kMostBytesOfAWindow = size_t{4} << 20;  // over all its parts

}  // namespace

void Memory::note_load(uintptr_t address) {
  const uintptr_t page = page_of(address);
  if (!in_arenas(page) || std::ranges::contains(loaded_pages_, page)) return;
  if (loaded_pages_.size() == kMostLoadedPages) loaded_pages_.pop_front();
  loaded_pages_.push_back(page);
}

void Memory::note_window(const std::shared_ptr<const std::vector<Bytes>>& parts) {
  std::erase_if(windows_, [](const auto& window) { return window.expired(); });
  windows_.emplace_back(parts);
}

Past Memory::past(bool with_windows) const {
  Past past;
  for (const uintptr_t page : loaded_pages_) past.keep_pages({pointer(page), kPageBytes});
  for (const auto& window : windows_) {
    const auto parts = window.lock();
    if (!with_windows || !parts) continue;
    for (const Bytes part : *parts) {
      past.keep_pages(
          {pointer(part.begin), std::min(part.size(), kMostBytesOfAWindow / parts->size())});
    }
  }
  return past;
}

Extent Memory::extent_of(Bytes bytes) const {
  if (!in_arenas(bytes.begin)) return {world_.rank(), bytes.begin, bytes.end};
  return {space_, bytes.begin - arenas_.begin, bytes.end - arenas_.begin};
}

void Memory::owe(uint64_t debtor, std::span<const Owed> debts) {
  Seat& seat = world_.seats()[world_.rank()];
  const auto paid =
      std::ranges::remove(std::span(seat.debts).first(seat.debt_count), debtor, &Debt::debtor);
  seat.debt_count -= paid.size();
  for (const auto& [bytes, only_reads, story] : debts) {
    if (seat.debt_count == Seat::kMostDebts) return;
    Debt& debt = seat.debts.at(seat.debt_count++);
    debt = {extent_of(bytes), debtor, only_reads, {}};
    debt.story = story;
  }
}

std::optional<std::string> Memory::debt_in(Bytes bytes, bool writing, uint64_t core) const {
  if (bytes.size() == 0) return std::nullopt;
  const Extent extent = extent_of(bytes);
  // The debts of a rank that runs free change as they are read.
  const auto seats = world_.free() ? world_.seats().subspan(world_.rank(), 1) : world_.seats();
  for (const Seat& seat : seats) {
    for (const Debt& debt : std::span(seat.debts).first(seat.debt_count)) {
      if (debt.debtor != core && debt.only_reads == writing && debt.extent.overlaps(extent)) {
        return std::string(debt.story.view());
      }
    }
  }
  return std::nullopt;
}

}  // namespace tilewire::sim
