// tilewire.ExpertParallel, and what it makes: tilewire.Dispatched and tilewire.Plan.
#include <nanobind/stl/string.h>

#include <array>
#include <memory>
#include <tuple>

#include "arrays.hpp"
#include "bindings.hpp"
#include "pending.hpp"
#include "scalars.hpp"
#include "torch.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

struct PyPlan {
  Plan own;
  std::shared_ptr<Plan> shared;  // On a GPU, where a dispatch's counts lie in the plan.
  int64_t tokens = 0;

  [[nodiscard]] tw_plan handle() const { return (shared ? *shared : own).handle(); }
};

struct PyDispatched {
  nb::object rows;  // Null once taken.
  nb::object counts;
  nb::object scales;  // None without fp8_dispatch. Otherwise it goes with the rows.
  PyPlan plan;

  static nb::object held(const char* name, const nb::object& array) {
    if (!array) refuse("{}: take_rows() has taken them from this dispatch", name);
    return array;
  }
  nb::object take_rows() {
    nb::object taken = held("rows", rows);
    rows.reset();
    if (!scales.is_none()) scales.reset();
    return taken;
  }
};

const PyPlan& plan_of(nb::handle object) {
  if (const PyDispatched* d = nullptr; nb::try_cast(object, d, false) && d != nullptr)
    return d->plan;
  if (const PyPlan* plan = nullptr; nb::try_cast(object, plan, false) && plan != nullptr)
    return *plan;
  refuse("d must be what dispatch or plan returned, not {}", class_of(object));
}

struct DispatchArguments {
  Matrix x, expert_ids, weights;
  Family family;

  static DispatchArguments read(nb::handle x, nb::handle expert_ids, nb::handle weights,
                                const Place& place) {
    return {Matrix(x, "x", place), Matrix(expert_ids, "expert_ids", place),
            Matrix::or_none(weights, "weights", place), Family::of(x)};
  }
};

struct CombineArguments {
  Matrix y, weights, out;
  tw_plan plan{};
  nb::object filled;  // The array of `out`, unless that is still to be made of these two.
  Buffer result;
  Family family;
};

tw_wire to_wire(nb::handle wire) {
  const std::string name = nb::isinstance<nb::str>(wire) ? text_of(wire) : "";
  if (name == "native") return TW_WIRE_NATIVE;
  if (name == "int8") return TW_WIRE_INT8;
  if (name == "fp8") return TW_WIRE_FP8;
  refuse("wire is {}, but must be 'native', 'int8' or 'fp8'", text_of(nb::repr(wire)));
}

std::vector<int32_t> to_placement(nb::handle given, int64_t num_experts) {
  nb::object placement = nb::borrow(given);
  if (torch::is_tensor(placement)) {
    if (placement.attr("is_cuda").is(Py_True)) placement = placement.attr("cpu")();
    torch::view(placement, "placement", Access::kRead, {});  // Refuses one that cannot be read.
    placement = placement.attr("tolist")();
  }
  // A mapping would iterate over its keys.
  if (!PySequence_Check(placement.ptr())) {
    refuse("placement must be a sequence of ranks, not {}", class_of(placement));
  }
  std::vector<int32_t> ranks;
  for (const nb::handle rank : placement) {
    ranks.push_back(to_integer<int32_t>(rank, "a rank in placement"));
  }
  if (std::ssize(ranks) != num_experts) {
    refuse("placement has {} ranks, but num_experts is {}", ranks.size(), num_experts);
  }
  return ranks;
}

class PyExpertParallel {
 public:
  PyExpertParallel(nb::handle comm, nb::handle num_experts, nb::handle hidden, nb::handle top_k,
                   nb::handle dtype, nb::handle max_tokens, nb::handle placement, nb::handle wire,
                   nb::handle invariant, nb::handle group_scales, nb::handle per_route,
                   nb::handle fp8_dispatch)
      : comm_object_(nb::borrow(comm)) {
    std::vector<int32_t> ranks;
    locally("ExpertParallel", [&] {
      if (!nb::try_cast(comm, comm_, false) || comm_ == nullptr) {
        refuse("comm must be a Communicator, not {}", class_of(comm));
      }
      options_.num_experts = to_integer<int64_t>(num_experts, "num_experts");
      options_.hidden = to_integer<int64_t>(hidden, "hidden");
      options_.top_k = to_integer<int64_t>(top_k, "top_k");
      options_.dtype = to_dtype(dtype);
      options_.wire = to_wire(wire);
      options_.invariant = static_cast<bool>(nb::bool_(invariant));
      options_.group_scales = static_cast<bool>(nb::bool_(group_scales));
      options_.per_route = static_cast<bool>(nb::bool_(per_route));
      options_.fp8_dispatch = static_cast<bool>(nb::bool_(fp8_dispatch));
      if (!max_tokens.is_none())
        options_.max_tokens = to_integer<int64_t>(max_tokens, "max_tokens");
      if (!placement.is_none()) ranks = to_placement(placement, options_.num_experts);
    });

    tw_ep_options options = options_;
    if (!ranks.empty()) options.placement = ranks.data();
    tw_ep made{};
    // Reserving room for max_tokens can take a while.
    raise_if_failed(without_gil([&, handle = comm_->handle("ExpertParallel")] {
      return tw_ep_create(handle, &options, &made);
    }));
    ep_ = decltype(ep_)(made);

    const int32_t* experts = nullptr;
    int64_t count = 0;
    throw_if_failed(tw_ep_local_experts(made, &experts, &count));
    local_experts_ = {experts, static_cast<size_t>(count)};
  }

  [[nodiscard]] Communicator& communicator() const { return *comm_; }
  [[nodiscard]] nb::object comm_object() const { return comm_object_; }
  [[nodiscard]] const tw_ep_options& options() const { return options_; }

  [[nodiscard]] nb::list local_experts() const {
    nb::list experts;
    for (const int32_t expert : local_experts_) experts.append(expert);
    return experts;
  }

  [[nodiscard]] PyDispatched dispatch(nb::handle x, nb::handle expert_ids,
                                      nb::handle weights) const {
    const tw_comm comm = comm_->handle("dispatch");
    const auto in = comm_->enter("dispatch", {x, expert_ids, weights}, [&](const Place& place) {
      return DispatchArguments::read(x, expert_ids, weights, place);
    });
    return dispatched(in, [&](tw_dispatched* made) {
      return tw_dispatch(comm, ep_.handle(), in.x.get(), in.expert_ids.get(), in.weights.get(),
                         made);
    });
  }

  [[nodiscard]] PyPending dispatch_start(nb::handle x, nb::handle expert_ids,
                                         nb::handle weights) const {
    const auto prepare = [&](const Place& place) -> Startable {
      const auto in = std::make_shared<DispatchArguments>(
          DispatchArguments::read(x, expert_ids, weights, place));
      return {in,
              [this, in](tw_comm comm, tw_pending* pending) {
                return tw_dispatch_start(comm, ep_.handle(), in->x.get(), in->expert_ids.get(),
                                         in->weights.get(), pending);
              },
              [this, alive = nb::find(this), in](tw_pending pending) {
                return nb::cast(dispatched(
                    *in, [&](tw_dispatched* made) { return tw_dispatch_finish(pending, made); }));
              }};
    };
    return {comm_object_, "dispatch_start", discard_dispatch, {x, expert_ids, weights}, prepare};
  }

  [[nodiscard]] PyPlan plan(nb::handle tokens, nb::handle origins, nb::handle weights) const {
    const tw_comm comm = comm_->handle("plan");
    const auto [count, sources,
                kept] = comm_->enter("plan", {origins, weights}, [&](const Place& place) {
      return std::tuple{to_integer<int64_t>(tokens, "tokens"), Matrix(origins, "origins", place),
                        Matrix::or_none(weights, "weights", place)};
    });
    tw_plan made{};
    const tw_status status = without_gil([&] {
      return tw_plan_create(comm, ep_.handle(), count, sources.get(), kept.get(), &made);
    });
    PyPlan plan{Plan(made), {}, count};
    raise_if_failed(status);
    return plan;
  }

  [[nodiscard]] nb::object combine(nb::handle y, nb::handle d, nb::handle weights,
                                   nb::handle out) const {
    const tw_comm comm = comm_->handle("combine");
    auto in = comm_->enter("combine", {y, weights, out}, [&](const Place& place) {
      return read_combine(y, d, weights, out, place);
    });
    return combined(in, [&] {
      return tw_combine(comm, ep_.handle(), in.plan, in.y.get(), in.weights.get(), in.out.get());
    });
  }

  [[nodiscard]] PyPending combine_start(nb::handle y, nb::handle d, nb::handle weights,
                                        nb::handle out) const {
    const auto prepare = [&](const Place& place) -> Startable {
      const auto in = std::make_shared<CombineArguments>(read_combine(y, d, weights, out, place));
      return {in,
              [this, in](tw_comm comm, tw_pending* pending) {
                return tw_combine_start(comm, ep_.handle(), in->plan, in->y.get(),
                                        in->weights.get(), in->out.get(), pending);
              },
              [this, alive = nb::find(this), in](tw_pending pending) {
                return combined(*in, [&] { return tw_combine_finish(pending); });
              }};
    };
    return {comm_object_, "combine_start", tw_combine_finish, {y, weights, out}, prepare};
  }

 private:
  // The result of `call`, which is a dispatch or its finish.
  template <class Call>
  [[nodiscard]] PyDispatched dispatched(const DispatchArguments& in, const Call& call) const {
    tw_dispatched made{};
    const tw_status status = without_gil([&] { return call(&made); });
    Buffer rows(made.buffer, made.rows.data);
    PyDispatched d{{}, {}, nb::none(), {Plan(made.plan), {}, in.x.get()->rows}};
    raise_if_failed(status);

    if (options_.fp8_dispatch != 0) {
      const auto owner = std::make_shared<Buffer>(std::move(rows));
      d.rows = in.family.wrap_rows(owner, made.rows);
      d.scales = in.family.wrap_rows(owner, made.scales);
    } else {
      d.rows = in.family.wrap(*comm_, Block(std::move(rows)), options_.dtype,
                              std::array{made.rows.rows, made.rows.cols});
    }
    d.counts = in.family.wrap(*comm_, counts_of(d.plan, made.counts), TW_INT64,
                              std::array{std::ssize(local_experts_)});
    return d;
  }

  [[nodiscard]] CombineArguments read_combine(nb::handle y, nb::handle d, nb::handle weights,
                                              nb::handle out, const Place& place) const {
    const PyPlan& plan = plan_of(d);
    CombineArguments in{Matrix(y, "y", place),
                        Matrix::or_none(weights, "weights", place),
                        {},
                        plan.handle(),
                        {},
                        {},
                        {}};
    if (!out.is_none()) {
      in.filled = nb::borrow(out);
      in.out = Matrix(out, "out", place, Access::kWrite);
      return in;
    }
    in.family = Family::of(y);
    if (comm_->on_gpu() && in.family.is_torch()) {
      // No peer reads it, and the shared memory of a GPU cannot grow.
      in.filled = torch::empty_like(y, plan.tokens, options_.hidden);
      in.out = Matrix(in.filled, "out", place);
    } else {
      in.result =
          comm_->allocate(std::array{plan.tokens, options_.hidden}, tw_dtype_size(options_.dtype));
      in.out = Matrix(tw_matrix_of(in.result.data(), options_.dtype, plan.tokens, options_.hidden));
    }
    return in;
  }

  // The result of `call`, which is a combine or its finish.
  template <class Call>
  [[nodiscard]] nb::object combined(CombineArguments& in, const Call& call) const {
    raise_if_failed(without_gil(call));
    if (in.filled) return std::move(in.filled);
    return in.family.wrap(*comm_, Block(std::move(in.result)), options_.dtype,
                          std::array{in.out.get()->rows, options_.hidden});
  }

  // A CPU's counts are copied, so that they hold nothing alive and writing to them harms no plan.
  // On a GPU that would take another launch.
  Block counts_of(PyPlan& plan, const int64_t* counts) const {
    if (!comm_->on_gpu()) return Block({counts, local_experts_.size()});
    plan.shared = std::make_shared<Plan>(std::move(plan.own));
    return {plan.shared, const_cast<int64_t*>(counts)};
  }

  nb::object comm_object_;  // Keeps `comm_` alive.
  Communicator* comm_ = nullptr;
  tw_ep_options options_ = sized<tw_ep_options>();
  Owned<tw_ep, tw_ep_destroy> ep_;
  std::span<const int32_t> local_experts_;  // Owned by `ep_`.
};

std::string repr(const PyExpertParallel& self) {
  const tw_ep_options& options = self.options();
  return fmt::format("<tilewire.ExpertParallel num_experts={} hidden={} top_k={} dtype={}>",
                     options.num_experts, options.hidden, options.top_k,
                     tw_dtype_name(options.dtype));
}

}  // namespace

void bind_expert_parallel(nb::module_& module) {
  nb::class_<PyDispatched>(module, "Dispatched", nb::is_generic(), nb::pooled(),
                           "What a dispatch brought to this rank, and the way back for combine.")
      .def_prop_ro(
          "rows", [](const PyDispatched& self) { return PyDispatched::held("rows", self.rows); },
          "[N, H]: by local expert, then source rank, token and slot. May be overwritten.")
      .def_prop_ro(
          "scales",
          [](const PyDispatched& self) { return PyDispatched::held("scales", self.scales); },
          "With fp8_dispatch, float32 [N, ceil(H / 128)]: a factor for each 128 elements. Else "
          "None.")
      .def_ro("counts", &PyDispatched::counts, "The rows of each local expert, as int64.")
      .def("take_rows", &PyDispatched::take_rows,
           "Return the rows and stop holding them, so that they can be freed before combine.\n\n"
           "It stops holding the scales too, which share their memory.");
  // NOLINTNEXTLINE(bugprone-unused-raii): making it registers it
  nb::class_<PyPlan>(module, "Plan", "The way back for combine. Made by ExpertParallel.plan().");

  using Ep = PyExpertParallel;
  using Any = nb::handle;
  nb::class_<Ep> type(module, "ExpertParallel", nb::is_weak_referenceable(),
                      "The shape and placement of an MoE layer. Making one is not collective.");
  type.def(nb::init<Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any>(), "comm"_a.none(),
           "num_experts"_a.none(), "hidden"_a.none(), "top_k"_a.none(), "dtype"_a.none(),
           "max_tokens"_a = nb::none(), "placement"_a = nb::none(), "wire"_a.none() = "native",
           "invariant"_a.none() = false, "group_scales"_a.none() = false,
           "per_route"_a.none() = false, "fp8_dispatch"_a.none() = false)
      .def_prop_ro("comm", &Ep::comm_object)
      .def_prop_ro("num_experts", [](const Ep& self) { return self.options().num_experts; })
      .def_prop_ro("hidden", [](const Ep& self) { return self.options().hidden; })
      .def_prop_ro("top_k", [](const Ep& self) { return self.options().top_k; })
      .def_prop_ro("dtype", [](const Ep& self) { return tw_dtype_name(self.options().dtype); })
      .def_prop_ro("local_experts", &Ep::local_experts, "This rank's experts, in ascending order.")
      .def("__repr__", repr);
  def_collective(
      type, "dispatch", "x, expert_ids, weights=None",
      "Collective: send row t of x [T, H] to each expert in row t of expert_ids [T, K].\n\n"
      "An id of -1 is an unused slot. weights [T, K] are kept for combine.",
      &Ep::dispatch, "x"_a.none(), "expert_ids"_a.none(), "weights"_a = nb::none());
  def_collective(type, "combine", "y, d, weights=None, out=None",
                 "Collective: out[t] = sum over k of weights[t, k] * y[row of (t, k)].\n\n"
                 "y [N, H] is fastest in d.rows or Communicator.empty(). Without weights,\n"
                 "those given to dispatch apply, or ones if it had none.",
                 &Ep::combine, "y"_a.none(), "d"_a.none(), "weights"_a = nb::none(),
                 "out"_a = nb::none());
  def_collective(type, "plan", "tokens, origins, weights=None",
                 "Collective: what combine needs of rows that were dispatched by other means.\n\n"
                 "Row i of origins [N, 3] is the source rank, token and slot that row i of y will\n"
                 "answer. This rank has that many tokens, with weights [T, K] as for dispatch.",
                 &Ep::plan, "tokens"_a.none(), "origins"_a.none(), "weights"_a = nb::none());
  def_start(
      type, "dispatch_start", discard_dispatch, "x, expert_ids, weights=None",
      "Collective: start dispatch() and return a Pending, whose finish() gives its result.\n\n"
      "The call goes on in the background. Until the finish, do not change the arrays.",
      &Ep::dispatch_start, "x"_a.none(), "expert_ids"_a.none(), "weights"_a = nb::none());
  def_start(type, "combine_start", tw_combine_finish, "y, d, weights=None, out=None",
            "Collective: start combine() and return a Pending, whose finish() gives its result.\n\n"
            "The call goes on in the background. Until the finish, do not change the arrays.",
            &Ep::combine_start, "y"_a.none(), "d"_a.none(), "weights"_a = nb::none(),
            "out"_a = nb::none());
}

}  // namespace tilewire::python
