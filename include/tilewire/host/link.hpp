// How a kernel that was compiled outside the library reaches its peers.
#pragma once

#include "tilewire/host/services.hpp"
#include "tilewire/kernels/link.hpp"

namespace tilewire::host {

// The Link between the processes of a host, which may be asleep.
class Link : public kernels::DirectLink {
 public:
  using Waker = void (*)(const DirectLink& link, kernels::Range peers);

  Link(const DirectLink& link, Waker waker) : DirectLink(link), waker_(waker) {}

  template <class Core>
  void wake(Core& /*core*/, kernels::Range peers) const {
    waker_(*this, peers);
  }

 private:
  Waker waker_;
};

}  // namespace tilewire::host

// One core of a tw_launch, for the length of one call of its kernel.
struct tw_core {
  tilewire::host::Identity identity;
  tilewire::host::Link link;
  void* shared;
  tilewire::host::Services* cpu;     // null on sim
  tilewire::host::SimServices* sim;  // null on a CPU
};
