// tilewire.ExpertParallel and tilewire.Dispatched.
#include <nanobind/stl/string.h>

#include <array>
#include <memory>

#include "arrays.hpp"
#include "bindings.hpp"
#include "scalars.hpp"
#include "torch.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

using Plan = Owned<tw_plan, tw_plan_destroy>;

struct PyDispatched {
  nb::object rows;  // Null once taken.
  nb::object counts;
  Plan own_plan;
  std::shared_ptr<Plan> shared_plan;  // On a GPU, where `counts` lie in the plan.
  int64_t tokens = 0;

  [[nodiscard]] tw_plan plan() const { return (shared_plan ? *shared_plan : own_plan).handle(); }

  [[nodiscard]] nb::object get_rows() const {
    if (!rows) refuse("rows: take_rows() has taken them from this dispatch");
    return rows;
  }
  nb::object take_rows() {
    nb::object taken = get_rows();
    rows.reset();
    return taken;
  }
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
                   nb::handle invariant)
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

  [[nodiscard]] const Communicator& communicator() const { return *comm_; }
  [[nodiscard]] nb::object comm_object() const { return comm_object_; }
  [[nodiscard]] const tw_ep_options& options() const { return options_; }

  [[nodiscard]] nb::list local_experts() const {
    nb::list experts;
    for (const int32_t expert : local_experts_) experts.append(expert);
    return experts;
  }

  [[nodiscard]] PyDispatched dispatch(nb::handle x, nb::handle expert_ids,
                                      nb::handle weights) const {
    struct Arguments {
      Matrix x, expert_ids, weights;
      Family family;
    };
    const tw_comm comm = comm_->handle("dispatch");
    const Arguments in = collectively(comm, "dispatch", [&] {
      const Place place = comm_->place_for({x, expert_ids, weights});
      return Arguments{Matrix(x, "x", place), Matrix(expert_ids, "expert_ids", place),
                       Matrix::or_none(weights, "weights", place), Family::of(x)};
    });

    tw_dispatched made{};
    const tw_status status = without_gil([&] {
      return tw_dispatch(comm, ep_.handle(), in.x.get(), in.expert_ids.get(), in.weights.get(),
                         &made);
    });
    Block rows(Buffer(made.buffer, made.rows.data));
    PyDispatched d{{}, {}, Plan(made.plan), {}, in.x.get()->rows};
    raise_if_failed(status);

    d.rows = in.family.wrap(*comm_, std::move(rows), options_.dtype,
                            std::array{made.rows.rows, made.rows.cols});
    d.counts = in.family.wrap(*comm_, counts_of(d, made.counts), TW_INT64,
                              std::array{std::ssize(local_experts_)});
    return d;
  }

  [[nodiscard]] nb::object combine(nb::handle y, nb::handle dispatched, nb::handle weights,
                                   nb::handle out) const {
    struct Arguments {
      Matrix y, weights, out;
      tw_plan plan{};
      nb::object filled;  // The array of `out`, unless that is still to be made of these two.
      Buffer result;
      Family family;
    };
    const tw_comm comm = comm_->handle("combine");
    Arguments in = collectively(comm, "combine", [&] {
      const Place place = comm_->place_for({y, weights, out});
      const PyDispatched* d = nullptr;
      if (!nb::try_cast(dispatched, d, false) || d == nullptr) {
        refuse("d must be what dispatch returned, not {}", class_of(dispatched));
      }
      Arguments read{Matrix(y, "y", place),
                     Matrix::or_none(weights, "weights", place),
                     {},
                     d->plan(),
                     {},
                     {},
                     {}};
      if (!out.is_none()) {
        read.filled = nb::borrow(out);
        read.out = Matrix(out, "out", place, Access::kWrite);
        return read;
      }
      read.family = Family::of(y);
      if (comm_->on_gpu() && read.family.is_torch()) {
        // No peer reads it, and the shared memory of a GPU cannot grow.
        read.filled = torch::empty_like(y, d->tokens, options_.hidden);
        read.out = Matrix(read.filled, "out", place);
      } else {
        read.result =
            comm_->allocate(std::array{d->tokens, options_.hidden}, tw_dtype_size(options_.dtype));
        read.out =
            Matrix(tw_matrix_of(read.result.data(), options_.dtype, d->tokens, options_.hidden));
      }
      return read;
    });

    raise_if_failed(without_gil([&] {
      return tw_combine(comm, ep_.handle(), in.plan, in.y.get(), in.weights.get(), in.out.get());
    }));
    if (in.filled) return std::move(in.filled);
    return in.family.wrap(*comm_, Block(std::move(in.result)), options_.dtype,
                          std::array{in.out.get()->rows, options_.hidden});
  }

 private:
  // A CPU's counts are copied, so that they hold nothing alive and writing to them harms no plan.
  // On a GPU that would take another launch.
  Block counts_of(PyDispatched& d, const int64_t* counts) const {
    if (!comm_->on_gpu()) return Block({counts, local_experts_.size()});
    d.shared_plan = std::make_shared<Plan>(std::move(d.own_plan));
    return {d.shared_plan, const_cast<int64_t*>(counts)};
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
      .def_prop_ro("rows", &PyDispatched::get_rows,
                   "[N, H]: by local expert, then source rank, token and slot. May be overwritten.")
      .def_ro("counts", &PyDispatched::counts, "The rows of each local expert, as int64.")
      .def("take_rows", &PyDispatched::take_rows,
           "Return the rows and stop holding them, so that they can be freed before combine.");

  using Ep = PyExpertParallel;
  using Any = nb::handle;
  nb::class_<Ep> type(module, "ExpertParallel", nb::is_weak_referenceable(),
                      "The shape and placement of an MoE layer. Making one is not collective.");
  type.def(nb::init<Any, Any, Any, Any, Any, Any, Any, Any, Any>(), "comm"_a.none(),
           "num_experts"_a.none(), "hidden"_a.none(), "top_k"_a.none(), "dtype"_a.none(),
           "max_tokens"_a = nb::none(), "placement"_a = nb::none(), "wire"_a.none() = "native",
           "invariant"_a.none() = false)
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
}

}  // namespace tilewire::python
