#include "stream/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <span>
#include <stdexcept>

#include "support/floats.hpp"

namespace tilewire::test {
namespace {

using Floats = std::vector<float>;

float to_float16(float value) { return static_cast<float>(round_to(TW_FLOAT16, value)); }

// E4M3 has three bits of fraction, and its least normal value is 2^-6.
float to_float8(float value) {
  const float step = std::ldexp(1.0F, std::max(std::ilogb(value), -6) - 3);
  return std::clamp(std::nearbyint(value / step) * step, -448.0F, 448.0F);
}

struct Addend {
  Scaled row;
  float weight;
};

Scaled plain(Floats row) {
  const size_t size = row.size();
  return {std::move(row), Floats(size, 1)};
}

Floats sum(const std::vector<Addend>& addends, size_t hidden) {
  Floats total(hidden, addends.empty() ? 0.0F : -0.0F);
  for (const auto& [row, weight] : addends) {
    for (size_t i = 0; i < hidden; ++i) {
      total[i] = std::fma(row.values[i], row.scales[i] * weight, total[i]);
    }
  }
  return total;
}

// One token's way home.
class Journey {
 public:
  Journey(const Round& round, const Style& style, HostMap hosts, int owner)
      : round_(round),
        layer_(round.layer),
        style_(style),
        hosts_(std::move(hosts)),
        homes_(layer_.owners(static_cast<int>(hosts_.size()))),
        owner_(owner) {
    if (layer_.per_route) std::ranges::iota(hosts_, 0);
    for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
      const auto known = std::ranges::find(members_, hosts_[rank],
                                           [&](const auto& ranks) { return hosts_[ranks[0]]; });
      (known == members_.end() ? members_.emplace_back() : *known).push_back(rank);
    }
  }

  [[nodiscard]] Floats result(const Token& token) const {
    std::vector<Addend> addends;
    if (layer_.per_route || layer_.invariant) {
      for (int64_t slot = 0; slot < layer_.top_k; ++slot) {
        if (token.ids[slot] < 0) continue;
        Addend addend = answer(token, slot);
        if (layer_.wire != TW_WIRE_NATIVE && homes_[token.ids[slot]] != owner_) {
          addend.row = on_wire(addend.row.values, layer_.dtype == TW_FLOAT16);
        }
        addends.push_back(std::move(addend));
      }
      return sum(addends, layer_.hidden);
    }
    const auto is_home = [&](const auto& ranks) { return hosts_[ranks[0]] == hosts_[owner_]; };
    addends = of_host(token, *std::ranges::find_if(members_, is_home));
    for (const std::vector<int>& ranks : members_) {
      const std::vector<Addend> theirs = of_host(token, ranks);
      if (is_home(ranks) || theirs.empty()) continue;
      const Floats part = sum(theirs, layer_.hidden);
      addends.push_back({layer_.wire == TW_WIRE_NATIVE ? narrowed(part) : on_wire(part, false), 1});
    }
    return sum(addends, layer_.hidden);
  }

 private:
  [[nodiscard]] Addend answer(const Token& token, int64_t slot) const {
    Floats row;
    for (const uint64_t bits : round_.answer(token, slot)) {
      row.push_back(static_cast<float>(decode(bits, layer_.dtype)));
    }
    const double weight = round_to(style_.weight_type, token.weights[slot]);
    return {plain(row), style_.weights == Weights::kNowhere ? 1 : static_cast<float>(weight)};
  }

  [[nodiscard]] Scaled on_wire(const Floats& row, bool from_float16) const {
    return quantised(row, layer_.wire, layer_.group_scales, from_float16);
  }

  [[nodiscard]] Scaled narrowed(const Floats& part) const {
    Floats narrow;
    for (const float value : part)
      narrow.push_back(static_cast<float>(round_to(layer_.dtype, value)));
    const bool finite = std::ranges::all_of(narrow, [](float v) { return std::isfinite(v); });
    return plain(finite ? narrow : part);
  }

  // The ranks of a host take turns, in the order of hosts and then of ranks, to stand for an owner.
  [[nodiscard]] int agent_among(const std::vector<int>& ranks) const {
    const auto order = members_ | std::views::join | std::ranges::to<std::vector>();
    const auto turn = [&](int rank) {
      return (std::ranges::find(order, rank) - order.begin()) % std::ssize(ranks);
    };
    return *std::ranges::find(ranks, turn(owner_), turn);
  }

  [[nodiscard]] std::vector<Addend> of_host(const Token& token,
                                            const std::vector<int>& ranks) const {
    const int agent = agent_among(ranks);
    const auto is_read = [&](int rank) {
      return rank == agent || style_.places[rank % style_.places.size()] != Place::kPrivate;
    };
    const auto rows_where = [&](auto holds) {
      std::vector<Addend> rows;
      for (int64_t slot = 0; slot < layer_.top_k; ++slot) {
        if (token.ids[slot] >= 0 && holds(homes_[token.ids[slot]]))
          rows.push_back(answer(token, slot));
      }
      return rows;
    };
    auto addends =
        rows_where([&](int rank) { return std::ranges::contains(ranks, rank) && is_read(rank); });
    for (const int rank : ranks) {
      const auto rows = rows_where([&](int home) { return home == rank && !is_read(rank); });
      if (!rows.empty()) addends.push_back({narrowed(sum(rows, layer_.hidden)), 1});
    }
    return addends;
  }

  const Round& round_;
  const Layer& layer_;
  const Style& style_;
  HostMap hosts_;
  std::vector<int32_t> homes_;  // by expert
  int owner_;
  std::vector<std::vector<int>> members_;  // by host
};

}  // namespace

Scaled quantised(const Floats& row, tw_wire wire, bool groups, bool from_float16) {
  const float limit = wire == TW_WIRE_INT8 ? 127 : 448;
  const bool in_halves = from_float16 && wire == TW_WIRE_INT8 && !groups;
  Scaled result;
  for (const auto group : row | std::views::chunk(groups ? 128 : row.size())) {
    const bool finite = std::ranges::all_of(group, [](float v) { return std::isfinite(v); });
    const float peak = std::abs(std::ranges::max(group, {}, [](float v) { return std::abs(v); }));
    float inverse = peak == 0 ? 1 : limit / peak;
    if (in_halves && inverse <= 65504) inverse = to_float16(inverse);
    for (const float value : group) {
      const float product = in_halves ? to_float16(value * inverse) : value * inverse;
      // An integer has no negative zero.
      result.values.push_back(wire == TW_WIRE_INT8 ? std::nearbyint(product) + 0.0F
                                                   : to_float8(product));
      result.scales.push_back(peak == 0 ? 1 : peak / limit);
      if (!finite) result.scales.back() = NAN;
    }
  }
  return result;
}

float from_float8(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 3 & 15);
  const auto fraction = static_cast<float>((bits & 7) + (exponent == 0 ? 0 : 8));
  return std::ldexp(bits >> 7 == 0 ? fraction : -fraction, std::max(exponent, 1) - 10);
}

void check_against_model(const Round& round, const Style& style, const HostMap& hosts, int rank,
                         const tw_matrix& out) {
  const Journey journey(round, style, hosts, rank);
  for (int64_t t = 0; t < std::ssize(round.batches[rank]); ++t) {
    const Floats expected = journey.result(round.batches[rank][t]);
    const Row got = load_row(out, t);
    for (size_t col = 0; col < got.size(); ++col) {
      const double value = decode(got[col], out.dtype);
      if (same(value, round_to(out.dtype, expected[col]))) continue;
      throw std::runtime_error(fmt::format("token {}, column {} is {}, not {}", t, col, value,
                                           round_to(out.dtype, expected[col])));
    }
  }
}

void expect_modelled(const Comm& comm, const HostMap& hosts, const ExpertParallel& ep,
                     const Round& round, const Style& style) {
  Exchange exchange(comm, ep, round, style);
  exchange.dispatch().call_combine();
  scribble(exchange.y);  // A peer that still read it would now get NaN.
  check_against_model(round, style, hosts, comm.rank(), exchange.out.matrix());
  if (!exchange.out.guards_intact()) throw std::runtime_error("combine wrote outside `out`");
}

void expect_modelled(const Comm& comm, const HostMap& hosts, const Round& round,
                     const Style& style) {
  expect_modelled(comm, hosts, ExpertParallel(comm, round.layer.options()), round, style);
}

}  // namespace tilewire::test
