// Plans for callers with a dispatch of their own.
#include "api/boundary.hpp"
#include "api/ep.hpp"
#include "api/handles.hpp"
#include "ep/origins.hpp"

using namespace tilewire;
using api::handles;

tw_status tw_plan_create(tw_comm comm, tw_ep ep, int64_t tokens, const tw_matrix* origins,
                         const tw_matrix* weights, tw_plan* plan) {
  return api::guard("plan", [&] {
    if (plan != nullptr) *plan = {};
    const auto owner = handles().comms.get(comm.id);
    Collective call(*owner);
    const auto layer = call.prepare([&] {
      api::required("plan", plan);
      return api::layer_of(owner, ep);
    });
    plan->id =
        handles().plans.add(ep::plan_from_origins(call, owner, layer, tokens, origins, weights));
  });
}
