// Expert parallelism.
#include "api/ep.hpp"

#include <memory>
#include <utility>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "ep/calls.hpp"
#include "tilewire/kernels/packed.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::layer_of;
using api::required;

std::shared_ptr<ep::Layer> api::layer_of(const std::shared_ptr<Communicator>& comm, tw_ep handle) {
  std::shared_ptr<ep::Layer> layer = handles().layers.get(handle.id);
  layer->check_owner(comm);
  return layer;
}

void api::hand_over(ep::Dispatched result, tw_dispatched* dispatched) {
  auto& [rows, plan] = result;
  const kernels::Layer& shape = plan.layer->shape();
  dispatched->rows =
      tw_matrix_of(rows.data(), shape.dtype, plan.rows, static_cast<int64_t>(shape.hidden));
  if (plan.layer->fp8_dispatch()) {
    const auto stride = static_cast<int64_t>(plan.layer->sent_shape().row_bytes());
    const auto groups =
        static_cast<int64_t>(kernels::scale_count(ep::kDispatchedFp8, shape.hidden));
    dispatched->rows = {rows.data() + kernels::packed_values(ep::kDispatchedFp8),
                        TW_FLOAT8_E4M3,
                        plan.rows,
                        dispatched->rows.cols,
                        stride,
                        1};
    dispatched->scales = {rows.data() + kernels::packed_scales(ep::kDispatchedFp8, shape.hidden),
                          TW_FLOAT32,
                          plan.rows,
                          groups,
                          stride,
                          sizeof(float)};
  }
  dispatched->counts = plan.counts();
  dispatched->buffer.id = handles().buffers.add(std::move(rows));
  dispatched->plan.id = handles().plans.add(std::move(plan));
}

tw_status tw_ep_create(tw_comm comm, const tw_ep_options* options, tw_ep* ep) {
  return guard("ep_create", [&] {
    required("ep", ep) = {};
    const tw_ep_options& o = api::options_of(options);
    ep->id = handles().layers.add(std::make_shared<ep::Layer>(
        handles().comms.get(comm.id),
        ep::Options{o.num_experts, o.hidden, o.top_k, o.dtype, o.wire, o.invariant != 0,
                    o.max_tokens, o.placement, o.group_scales != 0, o.per_route != 0,
                    o.fp8_dispatch != 0}));
  });
}

tw_status tw_ep_destroy(tw_ep ep) {
  return guard("ep_destroy", [&] { handles().layers.release(ep.id); });
}

tw_status tw_ep_local_experts(tw_ep ep, const int32_t** experts, int64_t* count) {
  return guard("local_experts", [&] {
    const auto layer = handles().layers.get(ep.id);
    required("experts", experts) = layer->local_experts().data();
    required("count", count) = std::ssize(layer->local_experts());
  });
}

tw_status tw_dispatch(tw_comm comm, tw_ep ep, const tw_matrix* x, const tw_matrix* expert_ids,
                      const tw_matrix* weights, tw_dispatched* dispatched) {
  return guard("dispatch", [&] {
    if (dispatched != nullptr) *dispatched = {};
    const auto owner = handles().comms.get(comm.id);
    Collective call(*owner);
    auto layer = call.prepare([&] {
      required("dispatched", dispatched);
      return layer_of(owner, ep);
    });
    api::hand_over(ep::dispatch(call, std::move(layer), x, expert_ids, weights), dispatched);
  });
}

tw_status tw_combine(tw_comm comm, tw_ep ep, tw_plan plan, const tw_matrix* y,
                     const tw_matrix* weights, const tw_matrix* out) {
  return guard("combine", [&] {
    const auto owner = handles().comms.get(comm.id);
    Collective call(*owner);
    const auto layer = call.prepare([&] { return layer_of(owner, ep); });
    const ep::Plan routes = call.prepare([&] { return handles().plans.get(plan.id); });
    ep::combine(call, *layer, routes, y, weights, out);
  });
}

tw_status tw_plan_destroy(tw_plan plan) {
  return guard("plan_destroy", [&] { handles().plans.release(plan.id); });
}
