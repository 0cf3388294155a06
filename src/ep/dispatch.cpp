#include "tilewire/kernels/dispatch.hpp"

#include <utility>

#include "base/dtype.hpp"
#include "ep/calls.hpp"
#include "ep/crossing.hpp"
#include "ep/disagreement.hpp"
#include "ep/matrix.hpp"
#include "tilewire/kernels/quantize.hpp"
#include "tilewire/kernels/stream_dispatch.hpp"

namespace tilewire::ep {
namespace {

void check_arguments(const Communicator& comm, const Layer& layer, const tw_matrix* x,
                     const tw_matrix* expert_ids, const tw_matrix* weights,
                     kernels::DispatchArgs& args) {
  const kernels::Layer& shape = layer.shape();
  const Extent tokens{check_rows("x", x, kAnyRows, shape).rows, "one for each row of x"};
  layer.check_tokens("the number of tokens", tokens.count);
  args.ids = check_matrix("expert_ids", expert_ids, tokens, {shape.top_k, "top_k"});
  if (args.ids.dtype != TW_INT32 && args.ids.dtype != TW_INT64) {
    reject("expert_ids is {}, but must be int32 or int64", dtype_name(args.ids.dtype));
  }
  args.weights = check_weights(weights, tokens, shape);
  check_memory(comm, "x", *x);
  check_memory(comm, "expert_ids", args.ids);
  check_memory(comm, "weights", args.weights);
  args.layer = layer.sent_shape();
  args.signature = layer.dispatch_signature().hash();
  args.tokens = static_cast<uint32_t>(tokens.count);
}

void attach_plan(Communicator& comm, kernels::DispatchArgs& args, Plan& plan) {
  plan = allocate_plan(comm, std::move(plan.layer), args.tokens, args.weights.rows != 0);
  args.counts = plan.counts();
  args.routes = kernels::at<kernels::Route>(plan.block.data(), plan.routes_at);
  args.kept_weights = kernels::at<float>(plan.block.data(), plan.weights_at);
}

// Replaces `args.x` with its rows in FP8, which the result holds.
shm::Block quantize(Collective& call, const Layer& layer, kernels::DispatchArgs& args) {
  const size_t row_bytes = args.layer.row_bytes();
  shm::Block block = call.prepare([&] { return call.comm().take(args.tokens * row_bytes); });
  const kernels::Rows packed{block.data(), static_cast<int64_t>(row_bytes)};
  const kernels::Layer& shape = layer.shape();
  call.launch<kernels::Quantize<Link>>({packed, kDispatchedFp8, std::exchange(args.x, packed),
                                        shape.dtype, args.tokens, shape.hidden},
                                       {args.tokens * (row_bytes + shape.row_bytes())});
  return block;
}

cpu::Batch batch_of(const kernels::DispatchArgs& args) {
  return {args.tokens * args.layer.row_bytes() * (args.layer.top_k + 1)};
}

// Every path gives the same result.
cpu::Batch choose_path(Communicator& comm, const Layer& layer, kernels::DispatchArgs& args) {
  cpu::Batch batch = batch_of(args);
  const bool far = comm.distance().far();
  // Rows that are streamed go through memory whoever writes them.
  args.relay = comm.heritage().settings.relay.value_or(far && layer.gains_by_relay() &&
                                                       !comm.device().streams(batch));
  batch.for_far_cores = far && !args.relay;
  return batch;
}

void launch(Collective& call, const Plan& plan, kernels::DispatchArgs& args) {
  using Kernel = kernels::Dispatch<Link>;
  if (call.comm().gpu() != nullptr) {
    call.launch<Kernel>(cuda::Entry::kDispatch, plan.gpu_call(plan.layer->dispatch_signature()),
                        args, args.tokens);
  } else if (const Crossing* crossing = plan.layer->crossing()) {
    const auto stream = call.prepare([&] { return crossing->for_dispatch(call.comm()); });
    call.launch<kernels::StreamDispatch<Link>>({args, stream, plan.parties()}, batch_of(args));
  } else {
    call.launch<Kernel>(args, choose_path(call.comm(), *plan.layer, args));
  }
}

}  // namespace

Plan allocate_plan(Communicator& comm, std::shared_ptr<const Layer> layer, uint32_t tokens,
                   bool has_weights) {
  Plan plan;
  plan.layer = std::move(layer);
  plan.tokens = tokens;
  plan.has_weights = has_weights;
  const size_t routes = size_t{tokens} * plan.layer->shape().top_k;
  kernels::Packer packer;
  packer.place<int64_t>(plan.layer->local_experts().size());
  plan.round_at = packer.place<uint64_t>(comm.gpu() != nullptr ? 1 : 0);
  plan.routes_at = packer.place<kernels::Route>(routes);
  plan.weights_at = packer.place<float>(plan.has_weights ? routes : 0);
  plan.parties_at =
      packer.place<kernels::Party>(plan.layer->crossing() != nullptr ? comm.size() : 0);
  plan.block = comm.take(packer.bytes());
  return plan;
}

Dispatched dispatch(Collective& call, std::shared_ptr<const Layer> layer, const tw_matrix* x,
                    const tw_matrix* expert_ids, const tw_matrix* weights) {
  Communicator& comm = call.comm();
  Dispatched result;
  Plan& plan = result.plan;
  plan.layer = std::move(layer);
  kernels::DispatchReport report{};
  kernels::DispatchArgs args{};
  args.report = &report;
  const Crossing* crossing = plan.layer->crossing();
  if (crossing != nullptr) crossing->reserve(call, plan.layer->dispatch_signature().text());

  const DenseRows dense_x = call.prepare([&] {
    check_arguments(comm, *plan.layer, x, expert_ids, weights, args);
    attach_plan(comm, args, plan);
    DenseRows dense(*x, comm);
    dense.copy_in();
    if (Gpu* gpu = comm.gpu()) gpu->use(plan.layer->tables());
    return dense;
  });
  args.x = dense_x.rows();
  const shm::Block packed =
      plan.layer->fp8_dispatch() ? quantize(call, *plan.layer, args) : shm::Block();

  // Offered along with the counts, which saves a hand-shake whenever it is large enough.
  result.rows = call.prepare([&] {
    return plan.layer->enqueues() ? comm.take(plan.layer->capacity() * args.layer.row_bytes())
                                  : comm.arena().allocate_largest();
  });
  do {
    if (report.needed_bytes > result.rows.bytes()) {
      result.rows = {};
      result.rows = call.prepare([&] { return comm.take(report.needed_bytes); });
    }
    args.offer = {result.rows.offset(), result.rows.bytes()};
    launch(call, plan, args);
  } while (report.outcome == kernels::Outcome::kNeedsRoom);

  if (plan.layer->enqueues()) {
    plan.rows = plan.layer->capacity();
    return result;
  }
  if (report.outcome != kernels::Outcome::kDone) {
    fail_dispatch(call, plan.layer->dispatch_signature(), args.layer, report);
  }
  const size_t rows_bytes = report.rows * args.layer.row_bytes();
  if (crossing != nullptr) {
    result.rows.shrink(report.needed_bytes);
    plan.guests = call.or_break([&] { return result.rows.split(rows_bytes); });
  } else {
    if (comm.heritage().settings.device == DeviceKind::kCpu) {
      comm.distance().count_call(comm.link(), [&] { call.barrier(); });
    }
    result.rows.shrink(rows_bytes);
  }
  plan.rows = report.rows;
  plan.round = call.sequence();
  return result;
}

}  // namespace tilewire::ep
