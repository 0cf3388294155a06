// How a kernel that was compiled outside the library reaches its peers.
#pragma once

#include "tilewire/host/services.hpp"
#include "tilewire/kernels/link.hpp"

namespace tilewire::host {

// Maps the arenas of this host, and leaves those that `Far` reaches to it.
template <class Far>
class SplitLink : public kernels::DirectLink {
 public:
  // `far` is null if there is only this host.
  SplitLink(const DirectLink& link, Far* far) : DirectLink(link), far_(far) {}

  [[nodiscard]] bool maps(uint32_t peer) const { return far_ == nullptr || !far_->reaches(peer); }

  template <class Core>
  void put(Core& core, uint32_t peer, size_t offset, const void* source, size_t bytes,
           kernels::Place place = TW_HERE) const {
    if (maps(peer)) {
      DirectLink::put(core, peer, offset, source, bytes, place);
    } else {
      far_->put(peer, offset, source, bytes);
    }
  }

  template <class Core>
  void signal(Core& core, uint32_t peer, size_t offset, uint64_t value) const {
    if (maps(peer)) {
      DirectLink::signal(core, peer, offset, value);
    } else {
      core.drain();
      far_->signal(peer, offset, value);
    }
  }

  template <class Core>
  void mark(Core& core, uint32_t peer, size_t offset, uint64_t value) const {
    if (maps(peer)) {
      DirectLink::mark(core, peer, offset, value);
    } else {
      far_->mark(peer, offset, value);
    }
  }

 protected:
  [[nodiscard]] Far* far() const { return far_; }

 private:
  Far* far_;
};

// The library's network. The last three are the Link's operations of the same names.
class NetworkServices {
 public:
  [[nodiscard]] virtual bool reaches(uint32_t peer) const = 0;
  virtual void put(uint32_t peer, size_t offset, const void* source, size_t bytes) = 0;
  virtual void signal(uint32_t peer, size_t offset, uint64_t value) = 0;
  virtual void mark(uint32_t peer, size_t offset, uint64_t value) = 0;

 protected:
  ~NetworkServices() = default;
};

// The Link between processes, which may be asleep or on other hosts.
class Link : public SplitLink<NetworkServices> {
 public:
  using Waker = void (*)(const DirectLink& link, kernels::Range peers);

  Link(const DirectLink& link, NetworkServices* network, Waker waker)
      : SplitLink(link, network), waker_(waker) {}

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
