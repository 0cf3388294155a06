// Asynchronous copies, their events and their engine.
#include <array>
#include <memory_resource>
#include <vector>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/copies.hpp"
#include "comm/far_copies.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::required;

namespace {

// The caller's transfers, checked and turned into addresses. A short batch allocates nothing.
class Batch {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): `room_` is raw storage
  Batch(Communicator& comm, std::span<const tw_transfer> transfers) : comm_(comm) {
    copies_.reserve(transfers.size());
    try {
      for (const tw_transfer& transfer : transfers) add(transfer);
    } catch (const Failure& failure) {
      if (failure.status() != TW_INVALID_ARGUMENT || transfers.size() == 1) throw;
      reject("transfer {}: {}", copies_.size(), failure.what());
    }
  }

  [[nodiscard]] std::span<const kernels::Copy> copies() const { return copies_; }
  [[nodiscard]] std::span<const std::shared_ptr<Window>> windows() const { return windows_; }

 private:
  void add(const tw_transfer& transfer) {
    const size_t bytes = transfer.bytes;
    void* target = locate("target", transfer.target, bytes);
    const void* source = locate("source", transfer.source, bytes);
    const auto to = reinterpret_cast<uintptr_t>(target);
    const auto from = reinterpret_cast<uintptr_t>(source);
    if (const size_t apart = std::max(to, from) - std::min(to, from); apart < bytes) {
      reject("the source and the target overlap: they are {} bytes long and {} apart", bytes,
             apart);
    }
    copies_.push_back({target, source, bytes});
  }

  void* locate(const char* side, const tw_location& location, size_t bytes) {
    if (location.window.id == 0) {
      if (location.address == nullptr && bytes != 0) {
        reject("the {} has neither an address nor a window", side);
      }
      return location.address;
    }
    if (location.address != nullptr) reject("the {} has both an address and a window", side);
    return window(location.window).address(comm_, location.peer, location.offset, bytes);
  }

  const Window& window(tw_window handle) {
    const size_t index = std::ranges::find(ids_, handle.id) - ids_.begin();
    if (index == ids_.size()) {
      windows_.push_back(handles().windows.get(handle.id));
      ids_.push_back(handle.id);
    }
    return *windows_[index];
  }

  Communicator& comm_;
  std::array<std::byte, 8192> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size(),
                                              std::pmr::new_delete_resource()};
  std::pmr::vector<kernels::Copy> copies_{&memory_};
  std::pmr::vector<std::shared_ptr<Window>> windows_{&memory_};
  std::pmr::vector<uint64_t> ids_{&memory_};  // of `windows_`
};

void submit(const std::shared_ptr<Communicator>& comm, std::span<const tw_transfer> transfers,
            tw_event* event) {
  const Batch batch(*comm, transfers);
  Event started = leaves_host(*comm, batch.copies())
                      ? copy_across_hosts(comm, batch.copies())
                      : comm->copies().submit(comm, batch.copies(), batch.windows());
  if (event == nullptr) return;
  try {
    event->id = handles().events.add(std::move(started));
  } catch (const std::exception&) {
    // Only a failure that breaks may have started copies.
    throw comm->health().fail(Failure::current());
  }
}

}  // namespace

tw_status tw_copy(tw_comm comm, const tw_transfer* transfers, size_t count, tw_event* event) {
  return guard("copy", [&] {
    if (event != nullptr) *event = {};
    if (count != 0) required("transfers", transfers);
    const auto self = handles().comms.get(comm.id);
    self->require_host("copy engine");
    try {
      submit(self, {transfers, count}, event);
    } catch (const std::exception&) {
      self->copies().close_if_broken();
      throw;
    }
  });
}

tw_status tw_event_test(tw_event event, int* ended) {
  return guard("event_test", [&] {
    required("ended", ended) = 0;
    *ended = handles().events.get(event.id).test() ? 1 : 0;
  });
}

tw_status tw_event_wait(tw_event event, int64_t timeout_ms) {
  return guard("event_wait",
               [&] { handles().events.get(event.id).wait(api::timeout_ns(timeout_ms)); });
}

tw_status tw_event_destroy(tw_event event) {
  return guard("event_destroy", [&] { handles().events.release(event.id).retire(); });
}

tw_status tw_copy_engine_start(tw_comm comm, tw_copy_engine_info* info) {
  return guard("copy_engine_start", [&] {
    api::sized("info", info);
    const auto self = handles().comms.get(comm.id);
    self->require_host("copy engine");
    if (self->health().broken()) self->check();
    const Copies::Status status = self->copies().start();
    *info = {.struct_size = info->struct_size,
             .engine = status.engine,
             .view = status.view,
             .reason = {}};
    status.reason.copy(info->reason, sizeof(info->reason) - 1);
  });
}

tw_status tw_copy_engine_stop(tw_comm comm) {
  return guard("copy_engine_stop", [&] { handles().comms.get(comm.id)->copies().stop(); });
}
