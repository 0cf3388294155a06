// Communicators and their shared memory.
#include <cstring>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/background.hpp"
#include "comm/collective.hpp"
#include "comm/gpu_wait.hpp"
#include "comm/join.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::required;

namespace {

static_assert(sizeof(UniqueId) <= sizeof(tw_unique_id));

Invitation invite(const tw_init_options& options, const Settings& settings) {
  if (options.id != nullptr && options.all_gather != nullptr) {
    reject("both a unique id and an all-gather are given; choose one");
  }
  if (options.id != nullptr) {
    UniqueId id{};
    std::memcpy(&id, options.id, sizeof(id));
    return Invitation::from_id(id, options.rank, options.size, settings);
  }
  if (options.all_gather != nullptr) {
    const auto all_gather = [&](const void* own, void* all, size_t bytes) {
      const int status = options.all_gather(options.all_gather_context, own, all, bytes);
      if (status != 0) fail(TW_SYSTEM_ERROR, "the caller's all-gather failed (status {})", status);
    };
    return Invitation::from_all_gather(all_gather, options.rank, options.size, settings);
  }
  if (options.rank != 0 || options.size != 0) {
    reject("rank and size need a unique id or an all-gather to go with them");
  }
  return Invitation::from_launcher(settings);
}

Settings settings_for(const tw_init_options& options) {
  Settings settings = Settings::read();
  const auto refuse = [&](const std::string& reason) {
    if (!settings.fault) settings.fault.emplace(TW_INVALID_ARGUMENT, reason);
  };
  if (options.device != nullptr && !settings.choose_device(options.device)) {
    refuse(fmt::format("device is \"{}\", but must be cpu, sim, cuda or cuda:N", options.device));
  }
  if (options.max_sms < 0) refuse(fmt::format("max_sms is {}, which is negative", options.max_sms));
  if (options.max_sms > 0) settings.max_sms = options.max_sms;
  if (options.memory_limit != 0) settings.memory_limit = options.memory_limit;
  return settings;
}

// Peers may be waiting for what this rank has enqueued. If that fails, closing still succeeds.
void finish_enqueued(Communicator& comm) {
  if (comm.gpu() == nullptr || comm.busy() || comm.health().broken()) return;
  try {
    Gpu& gpu = *comm.gpu();
    const bool replays = gpu.has_graphs() && !gpu.capturing();
    if (replays) gpu.mark();  // Unlike the wait for all streams, this one can be interrupted.
    await_mark(comm);
    if (replays) gpu.finish_all_streams();
  } catch (const Failure& failure) {
    comm.health().fail(failure);
  }
}

}  // namespace

tw_status tw_unique_id_create(tw_unique_id* id) {
  return guard("unique_id", [&] {
    required("id", id) = {};
    const UniqueId fresh = UniqueId::create();
    std::memcpy(id, &fresh, sizeof(fresh));
  });
}

tw_status tw_init(const tw_init_options* options, tw_comm* comm) {
  return guard("init", [&] {
    required("comm", comm) = {};
    const tw_init_options chosen =
        options == nullptr ? tw_init_options{} : api::options_of(options);
    comm->id = handles().comms.add(join(
        [&](const Settings& settings) { return invite(chosen, settings); }, settings_for(chosen),
        {api::timeout_ns(chosen.timeout_ms), chosen.interrupted, chosen.interrupted_context}));
  });
}

tw_status tw_close(tw_comm comm) {
  return guard("close", [&] {
    // Other threads' calls may hold it a moment longer, and this ends them.
    if (const auto closing = handles().comms.releasable(comm.id)) {
      finish_enqueued(*closing);
      closing->deliver();
      closing->health().leave();
      closing->background().close();
      closing->copies().close();  // If this throws, the handle stays for another try.
    }
    handles().comms.release(comm.id);
  });
}

tw_status tw_describe_comm(tw_comm comm, tw_comm_info* info) {
  return guard("describe_comm", [&] {
    api::sized("info", info);
    const auto self = handles().comms.get(comm.id);
    const shm::Arena::Usage usage = self->arena().usage();
    const cpu::Budget& budget = self->heritage().budget;
    const Gpu* gpu = self->gpu();
    *info = {.struct_size = info->struct_size,
             .rank = self->rank(),
             .size = self->size(),
             .threads = static_cast<int>(budget.threads),
             .oversubscribed = budget.oversubscribed() ? 1 : 0,
             .timeout_ms = self->heritage().patience.timeout_ns / kNsPerMs,
             .used_bytes = usage.used_bytes,
             .cached_bytes = usage.cached_bytes,
             .grow_count = usage.grow_count,
             .device = device_name(self->heritage().settings.device),
             .device_index = gpu != nullptr ? gpu->index() : -1,
             .sms = gpu != nullptr ? static_cast<int>(gpu->sms()) : 0,
             .hosts = static_cast<int>(self->topology().hosts()),
             .host = static_cast<int>(self->topology().host_of(self->rank())),
             .transport = self->network() != nullptr ? self->network()->name() : "shm"};
  });
}

tw_status tw_barrier(tw_comm comm) {
  return guard("barrier", [&] { Collective(*handles().comms.get(comm.id)).barrier(); });
}

tw_status tw_split(tw_comm comm, int color, int key, tw_comm* part) {
  return guard("split", [&] {
    const auto parent = handles().comms.get(comm.id);
    Collective call(*parent);
    call.prepare([&] { required("part", part) = {}; });
    if (auto joined = split(call, color, key)) part->id = handles().comms.add(std::move(joined));
  });
}

tw_status tw_abort(tw_comm comm) {
  return guard("abort", [&] { handles().comms.get(comm.id)->abort(); });
}

tw_status tw_check(tw_comm comm) {
  return guard("check", [&] {
    const auto self = handles().comms.get(comm.id);
    const Gpu* gpu = self->gpu();
    const bool halted = gpu != nullptr && gpu->halt().cause != cuda::Cause::kNone;
    if (halted && gpu->is_caller()) {
      const Collective raises(*self);
    }
    self->check();
    if (halted) gpu->report_halt();
  });
}

tw_status tw_set_stream(tw_comm comm, void* stream) {
  return guard("set_stream", [&] {
    const auto self = handles().comms.get(comm.id);
    if (self->gpu() == nullptr) reject("the device is not cuda, so there is no stream");
    self->gpu()->set_stream(stream);
  });
}

tw_status tw_synchronize(tw_comm comm) {
  return guard("synchronize", [&] {
    const auto self = handles().comms.get(comm.id);
    if (self->gpu() != nullptr) Collective(*self).synchronize();
    self->check();
  });
}

tw_status tw_reject(tw_comm comm, const char* call, tw_status status, const char* reason) {
  return guard(call == nullptr ? "reject" : call, [&] {
    Collective(*handles().comms.get(comm.id)).refuse(api::rejection(status, reason));
  });
}

tw_status tw_alloc(tw_comm comm, size_t bytes, tw_buffer* buffer, void** data) {
  return guard("alloc", [&] {
    required("buffer", buffer) = {};
    required("data", data) = nullptr;
    shm::Block block = handles().comms.get(comm.id)->allocate(bytes);
    void* start = block.data();
    buffer->id = handles().buffers.add(std::move(block));
    *data = start;
  });
}

tw_status tw_free(tw_buffer buffer) {
  return guard("free", [&] { handles().buffers.release(buffer.id); });
}

tw_status tw_trim(tw_comm comm) {
  return guard("trim", [&] { handles().comms.get(comm.id)->trim(); });
}
