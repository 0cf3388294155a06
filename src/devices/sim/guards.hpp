// A guard is a step that a kernel takes only for safety: a write_back, invalidate, drain or wait.
// Dropping one shows whether any test notices.
#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "devices/sim/place.hpp"

namespace tilewire::sim {

class Guards {
 public:
  explicit Guards(std::string dropped) : dropped_(std::move(dropped)) {}

  // `kind` is a static string.
  [[nodiscard]] bool drops(const char* kind, Place place) {
    const auto [entry, fresh] = verdicts_.try_emplace({kind, place.file, place.line});
    if (fresh) {
      entry->second = *met_.insert(fmt::format("{}@{}", kind, name_of(place))).first == dropped_;
    }
    return entry->second;
  }

  // Each as "kind@file:line".
  [[nodiscard]] const std::set<std::string>& met() const { return met_; }

 private:
  std::string dropped_;
  std::map<std::tuple<const void*, const void*, int>, bool> verdicts_;
  std::set<std::string> met_;
};

}  // namespace tilewire::sim
