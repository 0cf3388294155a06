// Calls in two halves.
#include <memory>
#include <optional>
#include <utility>

#include "api/boundary.hpp"
#include "api/ep.hpp"
#include "api/handles.hpp"
#include "comm/background.hpp"
#include "ep/calls.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::Pending;
using api::required;

namespace {

// The caller's description of a matrix, which need not outlive the start.
class KeptMatrix {
 public:
  explicit KeptMatrix(const tw_matrix* matrix) {
    if (matrix != nullptr) matrix_ = *matrix;
  }

  [[nodiscard]] const tw_matrix* get() const { return matrix_ ? &*matrix_ : nullptr; }

 private:
  std::optional<tw_matrix> matrix_;
};

class Dispatch final : public StartedCall {
 public:
  Dispatch(std::shared_ptr<ep::Layer> layer, const tw_matrix* x, const tw_matrix* expert_ids,
           const tw_matrix* weights)
      : layer_(std::move(layer)), x_(x), expert_ids_(expert_ids), weights_(weights) {}

  ep::Dispatched take_result() { return std::move(result_); }

 private:
  void run(Collective& call) override {
    result_ = ep::dispatch(call, std::move(layer_), x_.get(), expert_ids_.get(), weights_.get());
  }

  std::shared_ptr<ep::Layer> layer_;
  KeptMatrix x_;
  KeptMatrix expert_ids_;
  KeptMatrix weights_;
  ep::Dispatched result_;
};

class Combine final : public StartedCall {
 public:
  Combine(std::shared_ptr<ep::Layer> layer, ep::Plan plan, const tw_matrix* y,
          const tw_matrix* weights, const tw_matrix* out)
      : layer_(std::move(layer)), plan_(std::move(plan)), y_(y), weights_(weights), out_(out) {}

 private:
  void run(Collective& call) override {
    ep::combine(call, *layer_, plan_, y_.get(), weights_.get(), out_.get());
  }

  std::shared_ptr<ep::Layer> layer_;
  ep::Plan plan_;
  KeptMatrix y_;
  KeptMatrix weights_;
  KeptMatrix out_;
};

// Takes the turn of a call that could not be made, and fails it on every rank.
class Refusal final : public StartedCall {
 public:
  explicit Refusal(const Failure& reason) : reason_(reason.status(), reason.what()) {}

 private:
  void run(Collective& call) override { call.refuse(reason_); }

  Failure reason_;
};

// `make(communicator)` gives the call, or throws why there is none.
template <class Make>
tw_status start(const char* name, tw_comm comm, tw_pending* pending, Make make) {
  return guard(name, [&] {
    if (pending != nullptr) *pending = {};
    Pending started{handles().comms.get(comm.id), {}};
    Background& background = started.comm->background();
    try {
      required("pending", pending);
      try {
        started.call = make(started.comm);
      } catch (const std::exception&) {
        started.call = background.make<Refusal>(Failure::current());
      }
      pending->id = handles().pendings.add(started);
    } catch (const std::exception&) {
      // With no finish to report it, the start has to wait for the peers itself.
      const Failure reason = Failure::current();
      Collective(*started.comm).refuse(reason);
    }
    background.start(*started.call);
  });
}

// Gives `use` the call, once that has ended well.
template <class Call, class Use>
tw_status finish(const char* name, tw_pending pending, Use use) {
  return guard(name, [&] {
    if (pending.id == 0) reject("the pending call's handle is zero");
    if (const Pending seen = handles().pendings.releasable(pending.id); seen.comm) {
      seen.comm->background().check_can_finish(*seen.call);
    }
    const Pending started = handles().pendings.release(pending.id);
    if (!started.comm) reject("this call was started by the process that forked this one");
    started.comm->background().finish(*started.call);
    auto* call = dynamic_cast<Call*>(started.call.get());
    if (call == nullptr) reject("the pending call is no {}, so its result is lost", name);
    use(*call);
  });
}

}  // namespace

tw_status tw_dispatch_start(tw_comm comm, tw_ep ep, const tw_matrix* x, const tw_matrix* expert_ids,
                            const tw_matrix* weights, tw_pending* pending) {
  return start("dispatch", comm, pending, [&](const std::shared_ptr<Communicator>& owner) {
    return owner->background().make<Dispatch>(api::layer_of(owner, ep), x, expert_ids, weights);
  });
}

tw_status tw_dispatch_finish(tw_pending pending, tw_dispatched* dispatched) {
  if (dispatched != nullptr) *dispatched = {};
  return finish<Dispatch>("dispatch", pending, [&](Dispatch& call) {
    if (dispatched != nullptr) api::hand_over(call.take_result(), dispatched);
  });
}

tw_status tw_combine_start(tw_comm comm, tw_ep ep, tw_plan plan, const tw_matrix* y,
                           const tw_matrix* weights, const tw_matrix* out, tw_pending* pending) {
  return start("combine", comm, pending, [&](const std::shared_ptr<Communicator>& owner) {
    auto layer = api::layer_of(owner, ep);
    return owner->background().make<Combine>(std::move(layer), handles().plans.get(plan.id), y,
                                             weights, out);
  });
}

tw_status tw_combine_finish(tw_pending pending) {
  return finish<Combine>("combine", pending, [](const Combine& /*call*/) {});
}

tw_status tw_reject_start(tw_comm comm, tw_status status, const char* reason, tw_pending* pending) {
  return start("reject", comm, pending, [&](const std::shared_ptr<Communicator>& owner) {
    return owner->background().make<Refusal>(api::rejection(status, reason));
  });
}
