#include "comm/window.hpp"

#include "api/boundary.hpp"
#include "api/handles.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::required;

static_assert(TW_ANY_PEER == Window::kAnyPeer);

tw_status tw_window_create(tw_comm comm, size_t bytes, int signals, tw_window* window) {
  return guard("window", [&] {
    const auto owner = handles().comms.get(comm.id);
    Collective call(*owner);
    call.prepare([&] { required("window", window) = {}; });
    window->id = handles().windows.add(std::make_shared<Window>(owner, call, bytes, signals));
  });
}

tw_status tw_window_destroy(tw_window window) {
  return guard("window_destroy", [&] { handles().windows.release(window.id); });
}

tw_status tw_window_data(tw_window window, tw_buffer* buffer, void** data) {
  return guard("window_data", [&] {
    const auto self = handles().windows.get(window.id);
    required("data", data) = self->data();
    if (buffer != nullptr) buffer->id = handles().buffers.add(self->block());
  });
}

tw_status tw_put(tw_window window, int peer, size_t offset, const void* source, size_t bytes) {
  return guard("put", [&] { handles().windows.get(window.id)->put(peer, offset, source, bytes); });
}

tw_status tw_get(tw_window window, int peer, size_t offset, void* target, size_t bytes) {
  return guard("get", [&] { handles().windows.get(window.id)->get(peer, offset, target, bytes); });
}

tw_status tw_signal(tw_window window, int peer, int signal) {
  return guard("signal", [&] { handles().windows.get(window.id)->signal(peer, signal); });
}

tw_status tw_put_signal(tw_window window, int peer, size_t offset, const void* source, size_t bytes,
                        int signal) {
  return guard("put_signal", [&] {
    handles().windows.get(window.id)->put_signal(peer, offset, source, bytes, signal);
  });
}

tw_status tw_wait(tw_window window, int peer, int signal, uint64_t count, int64_t timeout_ms,
                  uint64_t* seen) {
  return guard("wait", [&] {
    const uint64_t reached =
        handles().windows.get(window.id)->wait(peer, signal, count, api::timeout_ns(timeout_ms));
    if (seen != nullptr) *seen = reached;
  });
}
