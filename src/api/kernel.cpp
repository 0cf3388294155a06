// The caller's own kernels, and the simulator on which to develop them.
#include <string>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/user_kernel.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::required;

namespace {

UserKernel check(const Communicator& comm, const tw_kernel& kernel) {
  const bool on_gpu = comm.gpu() != nullptr;
  if (on_gpu != (kernel.gpu_function != nullptr)) {
    reject("the device is {}, which needs tilewire::{}launch",
           device_name(comm.heritage().settings.device), on_gpu ? "cuda::" : "");
  }
  if (on_gpu && kernel.gpu_version != cuda::Frame::kVersion) {
    reject("the kernel was compiled with the headers of another version of tilewire");
  }
  if (kernel.cores < 1 || kernel.cores > kMostCores) {
    reject("cores is {}, but must be 1 to {}", kernel.cores, kMostCores);
  }
  constexpr size_t kMostBytes = size_t{1} << 30;
  size_t room = kMostBytes / kernel.cores;
  for (const size_t bytes : {kernel.state_bytes, kernel.scratch_bytes, kernel.shared_bytes}) {
    if (bytes > room) {
      reject(
          "state_bytes {}, scratch_bytes {} and shared_bytes {} on {} core(s) come to over 1 GiB",
          kernel.state_bytes, kernel.scratch_bytes, kernel.shared_bytes, kernel.cores);
    }
    room -= bytes;
  }
  return {&required("the kernel's name", kernel.name),
          static_cast<uint32_t>(kernel.cores),
          kernel.state_bytes,
          kernel.scratch_bytes,
          kernel.shared_bytes,
          kernel.args,
          on_gpu ? nullptr : &required("start", kernel.start),
          on_gpu ? nullptr : &required("step", kernel.step),
          kernel.gpu_function};
}

}  // namespace

tw_status tw_describe_window(tw_window window, tw_window_view* view) {
  return guard("describe_window",
               [&] { required("view", view) = handles().windows.get(window.id)->view(); });
}

tw_status tw_launch(tw_comm comm, const tw_kernel* kernel) {
  return guard("launch", [&] {
    const auto self = handles().comms.get(comm.id);
    Collective call(*self);
    launch(call, call.prepare([&] { return check(*self, api::options_of(kernel, "kernel")); }));
  });
}

tw_status tw_describe_sim(tw_comm comm, tw_sim_info* info) {
  return guard("describe_sim", [&] {
    api::sized("info", info);
    const auto self = handles().comms.get(comm.id);
    if (self->sim() == nullptr) reject("the device is not sim (see TILEWIRE_DEVICE)");
    sim::World& world = self->sim()->world();
    const sim::World::Lock lock(world);
    thread_local std::string guards;
    guards.clear();
    for (const std::string& name : world.guards().met()) guards += name + '\n';
    *info = {.struct_size = info->struct_size,
             .seed = world.seed(),
             .replays = world.free() ? 0 : 1,
             .trace = world.trace(),
             .guards = guards.c_str()};
  });
}
