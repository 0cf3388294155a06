#include "tilewire/kernels/dispatch.hpp"

#include <utility>

#include "base/dtype.hpp"
#include "ep/calls.hpp"
#include "ep/matrix.hpp"

namespace tilewire::ep {
namespace {

void check_arguments(const Layer& layer, const tw_matrix* x, const tw_matrix* expert_ids,
                     const tw_matrix* weights, kernels::DispatchArgs& args) {
  const kernels::Layer& shape = layer.shape();
  const Extent tokens{check_rows("x", x, kAnyRows, shape).rows, "one for each row of x"};
  layer.check_tokens("the number of tokens", tokens.count);
  args.ids = check_matrix("expert_ids", expert_ids, tokens, {shape.top_k, "top_k"});
  if (args.ids.dtype != TW_INT32 && args.ids.dtype != TW_INT64) {
    reject("expert_ids is {}, but must be int32 or int64", dtype_name(args.ids.dtype));
  }
  args.weights = check_weights(weights, tokens, shape);
  args.layer = shape;
  args.signature = layer.dispatch_signature().hash();
  args.tokens = static_cast<uint32_t>(tokens.count);
}

void allocate_plan(shm::Arena& arena, kernels::DispatchArgs& args, Plan& plan) {
  plan.tokens = args.tokens;
  plan.has_weights = args.weights.rows != 0;
  const size_t routes = size_t{args.tokens} * args.layer.top_k;
  kernels::Packer packer;
  packer.place<int64_t>(plan.layer->local_experts().size());
  plan.routes_at = packer.place<kernels::Route>(routes);
  plan.weights_at = packer.place<float>(plan.has_weights ? routes : 0);
  plan.block = arena.allocate(packer.bytes());
  args.counts = plan.counts();
  args.routes = kernels::at<kernels::Route>(plan.block.data(), plan.routes_at);
  args.kept_weights = kernels::at<float>(plan.block.data(), plan.weights_at);
}

// Every path gives the same result.
cpu::Batch choose_path(Communicator& comm, const Layer& layer, kernels::DispatchArgs& args) {
  cpu::Batch batch{args.tokens * args.layer.row_bytes() * (args.layer.top_k + 1)};
  const bool far = comm.distance().far();
  // Rows that are streamed go through memory whoever writes them.
  args.relay = comm.heritage().settings.relay.value_or(far && layer.gains_by_relay() &&
                                                       !comm.device().streams(batch));
  batch.for_far_cores = far && !args.relay;
  return batch;
}

[[noreturn]] void confess_bad_id(Collective& call, const kernels::DispatchArgs& args,
                                 uint32_t route) {
  const uint32_t token = route / args.layer.top_k;
  const uint32_t slot = route % args.layer.top_k;
  call.confess(TW_INVALID_ARGUMENT,
               fmt::format("rank {}, token {}, slot {} names expert {}, but num_experts is {} (ids "
                           "run from 0 to {}; -1 is an unused slot)",
                           call.comm().rank(), token, slot, kernels::read_id(args.ids, token, slot),
                           args.layer.experts, args.layer.experts - 1));
}

}  // namespace

Dispatched dispatch(Collective& call, std::shared_ptr<const Layer> layer, const tw_matrix* x,
                    const tw_matrix* expert_ids, const tw_matrix* weights) {
  Communicator& comm = call.comm();
  shm::Arena& arena = comm.arena();
  Dispatched result;
  Plan& plan = result.plan;
  plan.layer = std::move(layer);
  kernels::DispatchReport report{};
  kernels::DispatchArgs args{};
  args.report = &report;

  const DenseRows dense_x = call.prepare([&] {
    check_arguments(*plan.layer, x, expert_ids, weights, args);
    allocate_plan(arena, args, plan);
    DenseRows dense(*x, arena);
    dense.copy_in();
    // Offered along with the counts, which saves a hand-shake whenever it is large enough.
    result.rows = arena.allocate_largest();
    return dense;
  });
  args.x = dense_x.rows();

  const size_t row_bytes = args.layer.row_bytes();
  const cpu::Batch batch = choose_path(comm, *plan.layer, args);

  do {
    if (report.needed_bytes > result.rows.bytes()) {
      result.rows = {};
      result.rows = call.prepare([&] { return arena.allocate(report.needed_bytes); });
    }
    args.offer = {result.rows.offset(), result.rows.bytes()};
    call.launch<kernels::Dispatch<shm::Link>>(args, batch);
  } while (report.outcome == kernels::Outcome::kNeedsRoom);

  if (report.bad_route != kernels::kNoBadRoute) confess_bad_id(call, args, report.bad_route);
  if (report.outcome != kernels::Outcome::kDone)
    call.explain(plan.layer->dispatch_signature().text());
  if (comm.sim() == nullptr) comm.distance().count_call(comm.link(), [&] { call.barrier(); });
  result.rows.shrink(report.rows * row_bytes);
  plan.rows = report.rows;
  plan.round = call.sequence();
  return result;
}

}  // namespace tilewire::ep
