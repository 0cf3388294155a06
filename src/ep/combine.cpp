#include "tilewire/kernels/combine.hpp"

#include <algorithm>

#include "ep/calls.hpp"
#include "ep/crossing.hpp"
#include "ep/disagreement.hpp"
#include "ep/matrix.hpp"
#include "tilewire/kernels/stream_combine.hpp"

namespace tilewire::ep {
namespace {

// Where the peers can read `y`, if they can.
uint64_t shared_offset(const shm::Arena& arena, const tw_matrix& y) {
  if (y.rows == 0) return 0;
  const Span span = span_of(y);
  const auto offset = arena.offset_of(span.begin, span.end);
  return offset ? *offset + (reinterpret_cast<uintptr_t>(y.data) - span.begin)
                : kernels::kNotShared;
}

struct Operands {
  DenseRows y;
  DenseRows out;
  shm::Block new_weights;
};

Operands check_arguments(Communicator& comm, const Layer& layer, const Plan& plan,
                         const tw_matrix* y, const tw_matrix* weights, const tw_matrix* out,
                         kernels::CombineArgs& args) {
  if (plan.layer.get() != &layer) reject("the dispatch (plan) was made by another layer (ep)");
  const Extent tokens{plan.tokens, "one for each token dispatched"};
  check_rows("y", y, {plan.rows, "one for each row that dispatch delivered"}, layer.shape());
  check_writable(check_rows("out", out, tokens, layer.shape()), *y);
  args.new_weights = check_weights(weights, tokens, layer.shape());

  check_memory(comm, "y", *y);
  check_memory(comm, "out", *out);
  check_memory(comm, "weights", args.new_weights);
  if (Gpu* gpu = comm.gpu()) gpu->use(plan.block);

  Operands operands{{*y, comm}, {*out, comm}, {}};
  operands.y.copy_in();
  args.own.weights = plan.has_weights ? plan.block.offset() + plan.weights_at : kernels::kNotShared;
  if (args.new_weights.rows != 0) {
    operands.new_weights = comm.take(sizeof(float) * plan.tokens * layer.shape().top_k);
    args.own.weights = operands.new_weights.offset();
  }
  return operands;
}

cpu::Batch batch_of(const Plan& plan, const kernels::Layer& shape) {
  const size_t rows = std::max<size_t>(plan.rows, size_t{plan.tokens} * shape.top_k);
  return {(rows + plan.tokens) * shape.row_bytes()};
}

void launch(Collective& call, const Layer& layer, const Plan& plan, kernels::CombineArgs& args) {
  using Kernel = kernels::Combine<Link>;
  if (call.comm().gpu() != nullptr) {
    args.signature = layer.combine_signature().hash();
    // A rank whose output is private works for its peers' tokens too.
    call.launch<Kernel>(cuda::Entry::kCombine, plan.gpu_call(layer.combine_signature()), args,
                        args.own.y == kernels::kNotShared ? UINT32_MAX : plan.tokens);
    return;
  }
  args.signature = layer.combine_signature().hash(plan.round);
  // The stores of a sum would first fetch each line from the peer's cache, and every put waits for
  // its last line.
  args.run_bytes = size_t{64} << 10;
  call.launch<Kernel>(args, batch_of(plan, args.layer));
}

kernels::Outcome combine_on_host(Collective& call, Layer& layer, const Plan& plan,
                                 kernels::CombineArgs& args) {
  kernels::CombineReport report{};
  args.report = &report;
  args.whole_rows = layer.invariant();
  args.chunk_bytes = layer.chunk_bytes();
  shm::Block inbox;
  // A call that is only enqueued gets no second try.
  bool offer_inbox = layer.enqueues() || layer.expects_staging || args.own.y == kernels::kNotShared;
  do {
    if (offer_inbox && !inbox) {
      inbox = call.prepare([&] { return call.comm().take(layer.inbox_bytes(plan.tokens)); });
      args.own.inbox = {inbox.offset(), inbox.bytes()};
    }
    launch(call, layer, plan, args);
    offer_inbox = true;
  } while (report.outcome == kernels::Outcome::kNeedsRoom);
  if (report.outcome == kernels::Outcome::kDone) layer.expects_staging = report.staged;
  return report.outcome;
}

kernels::Outcome combine_across_hosts(Collective& call, const Layer& layer, const Plan& plan,
                                      const kernels::CombineArgs& common) {
  Communicator& comm = call.comm();
  const bool late_weights = common.new_weights.rows != 0;
  if (late_weights) {  // Before the launch, whose first act is to announce them.
    const IeeeMode mode;
    kernels::SerialOps::widen(common.new_weights, {0, plan.tokens},
                              comm.link().direct<float>(comm.rank(), common.own.weights));
  }
  kernels::Outcome outcome{};
  kernels::StreamCombineArgs args{
      .layer = common.layer,
      .signature = layer.combine_signature().hash(plan.round),
      .stream = call.prepare([&] { return layer.crossing()->for_combine(comm); }),
      .wire = layer.crossing()->wire(),
      .parties = plan.parties(),
      .gate = comm.heritage().settings.start_gate,
      .resumed = false,
      .own = {common.own, plan.rows, late_weights ? 1U : 0U},
      .y = common.y,
      .out = common.out,
      .outcome = &outcome};
  do {
    call.launch<kernels::StreamCombine<Link>>(args, batch_of(plan, args.layer));
    args.resumed = true;
  } while (outcome == kernels::Outcome::kNeedsWeights);
  return outcome;
}

}  // namespace

void combine(Collective& call, Layer& layer, const Plan& plan, const tw_matrix* y,
             const tw_matrix* weights, const tw_matrix* out) {
  Communicator& comm = call.comm();
  kernels::CombineArgs args{};
  const Operands operands =
      call.prepare([&] { return check_arguments(comm, layer, plan, y, weights, out, args); });

  args.layer = layer.shape();
  args.y = operands.y.rows();
  args.y_rows = plan.rows;
  args.out = operands.out.rows();
  args.own.y = shared_offset(comm.arena(), operands.y.matrix());
  args.own.y_stride = args.y.stride;
  args.own.routes = plan.block.offset() + plan.routes_at;
  args.own.tokens = plan.tokens;

  const kernels::Outcome outcome = layer.crossing() != nullptr
                                       ? combine_across_hosts(call, layer, plan, args)
                                       : combine_on_host(call, layer, plan, args);
  if (outcome != kernels::Outcome::kDone) fail_combine(call, layer.combine_signature(), plan.round);
  call.or_break([&] { operands.out.copy_out(); });
}

}  // namespace tilewire::ep
