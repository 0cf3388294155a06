// The exact bits of a combine between hosts, worked out from the manual and with none of the
// library's code.
#pragma once

#include <vector>

#include "support/exchange.hpp"

namespace tilewire::test {

// The host of each rank.
using HostMap = std::vector<int>;

// A row as its receiver sees it: element i stands for values[i] * scales[i].
struct Scaled {
  std::vector<float> values;
  std::vector<float> scales;
};

// `from_float16`: the row is one of float16, whose INT8 products are rounded to float16 too.
Scaled quantised(const std::vector<float>& row, tw_wire wire, bool groups, bool from_float16);

// The value of an E4M3 byte that is not NaN.
float from_float8(uint64_t bits);

// Throws unless `out` holds exactly what this rank's combine must give.
void check_against_model(const Round& round, const Style& style, const HostMap& hosts, int rank,
                         const tw_matrix& out);

// Plays a round, and checks the rows and the sums. The layer must not quantise its dispatch.
void expect_modelled(const Comm& comm, const HostMap& hosts, const ExpertParallel& ep,
                     const Round& round, const Style& style = {});
void expect_modelled(const Comm& comm, const HostMap& hosts, const Round& round,
                     const Style& style = {});

}  // namespace tilewire::test
