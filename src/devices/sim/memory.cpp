#include "devices/sim/memory.hpp"

#include <algorithm>
#include <cstring>

namespace tilewire::sim {
namespace {

// Bounds the cost of a launch.
constexpr size_t kMostPages = 256;
constexpr size_t kMostPagesAtOnce = 16;

}  // namespace

void Memory::expect_loads(Bytes bytes) {
  const uintptr_t first = bytes.begin / kPageBytes * kPageBytes;
  const uintptr_t end = std::min(bytes.end, first + (kMostPagesAtOnce * kPageBytes));
  for (uintptr_t page = first; page < end; page += kPageBytes) {
    if (std::ranges::find(expected_pages_, page) != expected_pages_.end()) continue;
    if (expected_pages_.size() == kMostPages) expected_pages_.pop_front();
    expected_pages_.push_back(page);
  }
}

Snapshot Memory::snapshot() const {
  Snapshot pages;
  for (const uintptr_t page : expected_pages_) {
    std::memcpy(pages[page].data(), pointer(page), kPageBytes);
  }
  return pages;
}

Extent Memory::extent_of(Bytes bytes) const {
  if (!in_arenas(bytes.begin)) return {world_.rank(), bytes.begin, bytes.end};
  return {space_, bytes.begin - arenas_.begin, bytes.end - arenas_.begin};
}

void Memory::owe(uint64_t debtor, std::span<const std::pair<Bytes, std::string>> debts) {
  Seat& seat = world_.seats()[world_.rank()];
  const auto paid =
      std::ranges::remove(std::span(seat.debts).first(seat.debt_count), debtor, &Debt::debtor);
  seat.debt_count -= paid.size();
  for (const auto& [bytes, story] : debts) {
    if (seat.debt_count == Seat::kMostDebts) return;
    Debt& debt = seat.debts.at(seat.debt_count++);
    debt = {extent_of(bytes), debtor, {}};
    debt.story = story;
  }
}

std::optional<std::string> Memory::debt_in(Bytes bytes, uint64_t reader) const {
  if (bytes.size() == 0) return std::nullopt;
  const Extent extent = extent_of(bytes);
  // The debts of a rank that runs free change as they are read.
  const auto seats = world_.free() ? world_.seats().subspan(world_.rank(), 1) : world_.seats();
  for (const Seat& seat : seats) {
    for (const Debt& debt : std::span(seat.debts).first(seat.debt_count)) {
      if (debt.debtor != reader && debt.extent.overlaps(extent)) {
        return std::string(debt.story.view());
      }
    }
  }
  return std::nullopt;
}

}  // namespace tilewire::sim
