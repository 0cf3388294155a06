#pragma once

#include "base/bell.hpp"
#include "base/transport.hpp"
#include "tilewire/host/link.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire {

// The Link between processes. It maps the arenas of this host, each of which has its rank's Bell.
// In place of any other there is one page of this rank's own, where Health notes that peer's state.
class Link : public host::SplitLink<Transport> {
 public:
  explicit Link(const DirectLink& link, Transport* network = nullptr) : SplitLink(link, network) {}

  [[nodiscard]] Transport* network() const { return far(); }

  [[nodiscard]] Bell& bell(uint32_t peer) const {
    return *direct<Bell>(peer, kernels::control::kTransport);
  }

  // A peer on another host is woken when the signal lands.
  template <class Core>
  void wake(Core& /*core*/, kernels::Range peers) const {
    Bell::fence();
    for (uint32_t peer = peers.begin; peer < peers.end; ++peer) bell(peer).ring();
  }
};

}  // namespace tilewire
