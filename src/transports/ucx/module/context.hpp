// UCX, set up for active messages over RDMA devices and over TCP on one interface.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tilewire::ucx {

template <auto Release>
struct Releaser {
  void operator()(auto* object) const { Release(object); }
};
template <class T, auto Release>
using Owned = std::unique_ptr<T, Releaser<Release>>;

// Fails with "UCX cannot <action>".
void check(ucs_status_t status, std::string_view action);

class Context {
 public:
  Context(const std::string& interface, bool rendezvous);

  [[nodiscard]] ucp_worker_h worker() const { return worker_.get(); }
  [[nodiscard]] int events() const { return events_; }
  [[nodiscard]] bool uses_rdma(ucp_ep_h endpoint) const;

  // Whether the sender must hold messages back until they can leave at once, which any then can.
  // Before 1.16, the first that UCX queues starts a handshake that aborts if the peer goes away.
  [[nodiscard]] bool sends_at_once() const { return sends_at_once_; }

  // Must come before an endpoint is closed over TCP. UCX writes a farewell to the socket: it waits
  // for room with no deadline, and cuts into a half-sent message, whose rest the peer misreads.
  void shut_sockets() const;

 private:
  // While it is in use, UCX has a thread that a forked child would lack but still count on.
  struct Claim {
    Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();
  };

  Claim claim_;
  std::vector<std::string> rdma_devices_;
  Owned<ucp_context, ucp_cleanup> context_;
  Owned<ucp_worker, ucp_worker_destroy> worker_;
  int events_ = -1;  // the worker's
  bool sends_at_once_ = false;
};

}  // namespace tilewire::ucx
