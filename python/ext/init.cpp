// tilewire.init, and what a program asks before it: unique_id and describe_cuda.
#include <nanobind/stl/unique_ptr.h>

#include <climits>
#include <cstring>
#include <exception>
#include <memory>

#include "bindings.hpp"
#include "scalars.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

// Copies `source`, which must be a bytes-like object of exactly `bytes`.
void copy_bytes(void* target, size_t bytes, nb::handle source, const std::string& name) {
  if (!PyObject_CheckBuffer(source.ptr())) {
    refuse("{} must be bytes, not {}", name, class_of(source));
  }
  const nb::bytes content(source);
  if (content.size() != bytes) refuse("{} has {} bytes, not {}", name, content.size(), bytes);
  std::memcpy(target, content.data(), bytes);
}

// The caller's all-gather as a tw_all_gather_fn.
struct Gatherer {
  nb::handle function;
  size_t ranks = 0;
  std::exception_ptr failure;  // Held back until the C frames are gone.

  void gather(const void* sent, std::byte* received, size_t bytes) const {
    const nb::object parts = function(nb::bytes(sent, bytes));
    locally("init", [&] {
      if (!PySequence_Check(parts.ptr())) {
        refuse("all_gather must return a list of bytes, not {}", class_of(parts));
      }
      if (nb::len(parts) != ranks) {
        refuse("all_gather returned {} items, but size is {}", nb::len(parts), ranks);
      }
      for (size_t rank = 0; rank < ranks; ++rank) {
        copy_bytes(received + rank * bytes, bytes, parts[rank],
                   fmt::format("item {} from all_gather", rank));
      }
    });
  }

  static int call(void* context, const void* sent, void* received, size_t bytes) {
    auto& self = *static_cast<Gatherer*>(context);
    const nb::gil_scoped_acquire gil;
    try {
      self.gather(sent, static_cast<std::byte*>(received), bytes);
      return 0;
    } catch (const std::exception&) {
      self.failure = std::current_exception();
      return 1;
    }
  }
};

std::string to_device(nb::handle device) {
  if (!nb::isinstance<nb::str>(device) && std::string_view(class_of(device)) != "torch.device") {
    refuse("device must be a name such as 'cpu' or 'cuda:0', not {}", class_of(device));
  }
  std::string name = text_of(device);
  if (name.contains('\0')) refuse("device has a null character");
  return name;
}

std::unique_ptr<Communicator> join(nb::handle timeout, nb::handle rank, nb::handle size,
                                   nb::handle unique_id, nb::handle all_gather, nb::handle device,
                                   nb::handle max_sms, nb::handle memory_limit) {
  auto options = sized<tw_init_options>();
  tw_unique_id id{};
  Gatherer gatherer;
  std::string device_name;
  locally("init", [&] {
    options.timeout_ms = to_timeout_ms(timeout);
    answer_signals(options);
    if (!device.is_none()) {
      device_name = to_device(device);
      options.device = device_name.c_str();
    }
    if (!max_sms.is_none()) {
      options.max_sms = static_cast<int>(integer_in(max_sms, "max_sms", 1, INT_MAX));
    }
    if (!memory_limit.is_none()) {
      options.memory_limit = integer_in(memory_limit, "memory_limit", 1, INT64_MAX);
    }
    if (unique_id.is_none() && all_gather.is_none()) {
      if (rank.is_none() && size.is_none()) return;
      refuse("rank and size need unique_id or all_gather; without them the launcher decides");
    }
    if (rank.is_none() || size.is_none()) refuse("unique_id and all_gather need rank and size");
    options.rank = to_integer<int>(rank, "rank");
    options.size = to_integer<int>(size, "size");
    if (!unique_id.is_none()) {
      copy_bytes(id.bytes, sizeof id.bytes, unique_id, "unique_id");
      options.id = &id;
    }
    if (!all_gather.is_none()) {
      if (!PyCallable_Check(all_gather.ptr())) {
        refuse("all_gather must be callable, not {}", class_of(all_gather));
      }
      gatherer.function = all_gather;
      gatherer.ranks = options.size;
      options.all_gather = Gatherer::call;
      options.all_gather_context = &gatherer;
    }
  });

  tw_comm made{};
  const tw_status status = without_gil([&] { return tw_init(&options, &made); });
  Comm comm(made);
  if (gatherer.failure) std::rethrow_exception(gatherer.failure);
  raise_if_failed(status);
  return std::make_unique<Communicator>(std::move(comm));
}

nb::tuple usable_gpus() {
  auto info = sized<tw_cuda_info>();
  raise_if_failed(without_gil([&] { return tw_describe_cuda(&info); }));
  // The text may quote a path, or have been cut inside a character.
  return nb::make_tuple(info.devices, nb::bytes(info.text).attr("decode")("utf-8", "replace"));
}

}  // namespace

void bind_init(nb::module_& module) {
  module.def(
      "init", join, "timeout"_a = nb::none(), nb::kw_only(), "rank"_a = nb::none(),
      "size"_a = nb::none(), "unique_id"_a = nb::none(), "all_gather"_a = nb::none(),
      "device"_a = nb::none(), "max_sms"_a = nb::none(), "memory_limit"_a = nb::none(),
      "Collective: join the ranks that the launcher started; alone, a world of one.\n\n"
      "timeout bounds every wait, in seconds. Without a launcher, give rank, size and\n"
      "either unique_id or all_gather, a function from bytes to every rank's bytes.\n\n"
      "device is 'cpu', 'sim', 'cuda' or 'cuda:N'. max_sms caps the SMs that a kernel\n"
      "uses. memory_limit is this rank's shared memory in bytes, which a GPU takes at once.");
  module.def(
      "describe_cuda", usable_gpus,
      "How many GPUs this process can use, and the first one's name or why there is none.\n\n"
      "Loads the CUDA driver, after which a forked child cannot use it.");
  module.def(
      "unique_id",
      [] {
        const tw_unique_id id = unique_id();
        return nb::bytes(id.bytes, sizeof id.bytes);
      },
      "Bytes that name one new communicator. One rank makes them and passes them round.");
}

}  // namespace tilewire::python
