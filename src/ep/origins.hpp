// A plan for rows that were dispatched by other means, from where each of them came.
#pragma once

#include <cstdint>
#include <memory>

#include "ep/calls.hpp"

namespace tilewire::ep {

// Row i of `origins` is the source rank, token and slot of this rank's row i. `comm` is the call's.
Plan plan_from_origins(Collective& call, const std::shared_ptr<Communicator>& comm,
                       const std::shared_ptr<Layer>& layer, int64_t tokens,
                       const tw_matrix* origins, const tw_matrix* weights);

}  // namespace tilewire::ep
