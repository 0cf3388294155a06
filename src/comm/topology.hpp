// The hosts of a communicator's ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <ranges>
#include <vector>

#include "tilewire/kernels/hosts.hpp"

namespace tilewire {

class Topology {
 public:
  // Ranks whose `names` are equal share a host.
  template <std::ranges::input_range Names>
  explicit Topology(const Names& names) {
    std::vector<std::ranges::range_value_t<Names>> known;
    for (const auto& name : names) {
      host_of_.push_back(std::ranges::find(known, name) - known.begin());
      if (host_of_.back() == known.size()) known.push_back(name);
    }
    first_.assign(known.size() + 1, 0);
    for (const uint32_t host : host_of_) position_of_.push_back(first_[host + 1]++);
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    rank_at_.resize(host_of_.size());
    for (uint32_t rank = 0; rank < host_of_.size(); ++rank) {
      position_of_[rank] += first_[host_of_[rank]];
      rank_at_[position_of_[rank]] = rank;
    }
  }

  [[nodiscard]] uint32_t hosts() const { return first_.size() - 1; }
  [[nodiscard]] uint32_t host_of(uint32_t rank) const { return host_of_[rank]; }
  // Valid while this lives.
  [[nodiscard]] kernels::Hosts view() const {
    return {hosts(), host_of_.data(), position_of_.data(), rank_at_.data(), first_.data()};
  }

 private:
  std::vector<uint32_t> host_of_;
  std::vector<uint32_t> position_of_;
  std::vector<uint32_t> rank_at_;
  std::vector<uint32_t> first_;
};

}  // namespace tilewire
