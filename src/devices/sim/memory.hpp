// A communicator's memory, as its simulated cores see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devices/sim/bytes.hpp"
#include "devices/sim/past.hpp"
#include "devices/sim/stage.hpp"
#include "devices/sim/world.hpp"

namespace tilewire::sim {

// All calls need the World's Lock.
class Memory {
 public:
  // A Debt, before other processes are told.
  struct Owed {
    Bytes bytes;
    bool only_reads;
    std::string story;
  };

  // `space` is equal on all ranks of the communicator, and differs from any other's.
  Memory(World& world, Bytes arenas, uint64_t space)
      : world_(world), arenas_(arenas), space_(space) {}

  [[nodiscard]] uint64_t space() const { return space_; }
  [[nodiscard]] Bytes arenas() const { return arenas_; }
  [[nodiscard]] bool in_arenas(uintptr_t address) const {
    return arenas_.contains({pointer(address), 1});
  }

  // Other ranks' writes cannot be seen coming, so a launch keeps pages beforehand: those that cores
  // have loaded from lately and, if it asks, the parts of the windows that are still alive.
  void note_load(uintptr_t address);
  void note_window(const std::shared_ptr<const std::vector<Bytes>>& parts);
  [[nodiscard]] Past past(bool with_windows) const;

  // Replaces all of `debtor`'s debts.
  void owe(uint64_t debtor, std::span<const Owed> debts);
  // The story of another core's debt that forbids this access.
  [[nodiscard]] std::optional<std::string> debt_in(Bytes bytes, bool writing, uint64_t core) const;
  // A name for one more core.
  uint64_t new_debtor() { return (space_ + ++debtors_) ^ (uint64_t{world_.rank()} << 40); }

 private:
  [[nodiscard]] Extent extent_of(Bytes bytes) const;

  World& world_;
  Bytes arenas_;
  uint64_t space_;
  std::deque<uintptr_t> loaded_pages_;
  std::vector<std::weak_ptr<const std::vector<Bytes>>> windows_;
  uint64_t debtors_ = 0;
};

}  // namespace tilewire::sim
