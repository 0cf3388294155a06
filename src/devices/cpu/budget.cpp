#include "devices/cpu/budget.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

namespace tilewire::cpu {
namespace {

// For the ranks of one machine.
Budget share_out(std::span<const Allowance> ranks, size_t rank) {
  machine::CoreSet in_use;
  for (const Allowance& allowance : ranks) in_use |= allowance.cores;

  // Each core is divided evenly among the ranks that may run on it.
  std::vector<double> shares(ranks.size());
  for (size_t core = 0; core < in_use.size(); ++core) {
    if (!in_use[core]) continue;
    const auto users =
        std::ranges::count_if(ranks, [core](const Allowance& a) { return a.cores[core]; });
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (ranks[i].cores[core]) shares[i] += 1.0 / static_cast<double>(users);
    }
  }

  Budget budget;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Allowance& allowance = ranks[i];
    double share = shares[i] + 1e-6;  // Thirds must add up to a whole.
    auto allowed = static_cast<double>(allowance.cores.count());
    if (allowance.quota != 0) {  // Taken to be the whole job's.
      share = std::min(share, allowance.quota / static_cast<double>(ranks.size()));
      allowed = std::min(allowed, allowance.quota);
    }
    const double wanted = allowance.threads != 0 ? allowance.threads : share;
    const auto threads = static_cast<uint32_t>(std::max(1.0, std::min(wanted, allowed)));
    budget.most_threads = std::max(budget.most_threads, threads);
    if (i == rank) {
      budget.threads = threads;
      budget.cores = share;
      budget.throttled = share < shares[i];
    }
  }
  return budget;
}

}  // namespace

Budget Budget::of(std::span<const Allowance> ranks, size_t rank) {
  std::map<Digest, std::vector<Allowance>> machines;
  size_t place = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    std::vector<Allowance>& mates = machines[ranks[i].machine];
    if (i == rank) place = mates.size();
    mates.push_back(ranks[i]);
  }
  Budget budget = share_out(machines.extract(ranks[rank].machine).mapped(), place);
  for (const auto& [machine, others] : machines) {
    budget.most_threads = std::max(budget.most_threads, share_out(others, 0).most_threads);
  }
  return budget;
}

}  // namespace tilewire::cpu
