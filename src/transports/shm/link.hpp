#pragma once

#include "base/bell.hpp"
#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/link.hpp"

namespace tilewire::shm {

// The Link between processes that map each other's arenas. Each arena has its rank's Bell.
class Link : public kernels::DirectLink {
 public:
  using DirectLink::DirectLink;
  explicit Link(const DirectLink& link) : DirectLink(link) {}

  [[nodiscard]] Bell& bell(uint32_t peer) const {
    return *direct<Bell>(peer, kernels::control::kTransport);
  }

  template <class Core>
  void wake(Core& /*core*/, kernels::Range peers) const {
    Bell::fence();
    for (uint32_t peer = peers.begin; peer < peers.end; ++peer) bell(peer).ring();
  }
};

}  // namespace tilewire::shm
