#include "comm/far_copies.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "comm/traffic.hpp"
#include "comm/wait.hpp"

namespace tilewire {
namespace {

struct FarPlace {
  uint32_t peer;
  size_t offset;
};

std::optional<FarPlace> far_place(const Link& link, const void* address) {
  const size_t stride = link.direct(1, 0) - link.direct(0, 0);
  const size_t distance =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(link.direct(0, 0));
  const size_t peer = distance / stride;
  if (peer >= link.size() || link.maps(peer)) return std::nullopt;
  return FarPlace{static_cast<uint32_t>(peer), distance % stride};
}

class Copier {
 public:
  explicit Copier(Communicator& comm)
      : link_(comm.link()),
        wait_(comm,
              [this](int other, Health::Exit exit) {
                if (exit == Health::Exit::kGaveUp) return true;
                return std::cmp_equal(other, peer_) && (reading_ || exit == Health::Exit::kDied);
              }),
        traffic_(comm, wait_) {}

  void copy(const kernels::Copy& copy) {
    const auto to = far_place(link_, copy.target);
    const auto from = far_place(link_, copy.source);
    if (to && from) {
      std::vector<char> passing(std::min(copy.bytes, Transport::kAmpleBytes));
      for (size_t done = 0; done < copy.bytes; done += passing.size()) {
        const size_t bytes = std::min(copy.bytes - done, passing.size());
        get({from->peer, from->offset + done}, passing.data(), bytes);
        put({to->peer, to->offset + done}, passing.data(), bytes);
      }
    } else if (to) {
      put(*to, copy.source, copy.bytes);
    } else if (from) {
      get(*from, copy.target, copy.bytes);
    } else {
      std::memcpy(copy.target, copy.source, copy.bytes);
    }
  }

  void finish() const { traffic_.flush(written_); }

 private:
  void put(FarPlace to, const void* source, size_t bytes) {
    peer_ = to.peer;
    reading_ = false;
    written_ = {std::min(written_.begin, peer_), std::max(written_.end, peer_ + 1)};
    traffic_.put(to.peer, to.offset, source, bytes);
  }
  void get(FarPlace from, void* target, size_t bytes) {
    peer_ = from.peer;
    reading_ = true;
    traffic_.get(from.peer, from.offset, target, bytes);
    reading_ = false;
  }

  const Link& link_;
  uint32_t peer_ = 0;
  bool reading_ = false;
  kernels::Range written_{UINT32_MAX, 0};
  Wait wait_;
  Traffic traffic_;
};

}  // namespace

bool leaves_host(const Communicator& comm, std::span<const kernels::Copy> copies) {
  const Link& link = comm.link();
  return link.network() != nullptr && std::ranges::any_of(copies, [&](const kernels::Copy& copy) {
           return copy.bytes != 0 && (far_place(link, copy.target) || far_place(link, copy.source));
         });
}

Event copy_across_hosts(const std::shared_ptr<Communicator>& comm,
                        std::span<const kernels::Copy> copies) {
  Event earlier = comm->copies().submit(comm, {}, {});
  earlier.wait(0);
  try {
    Copier copier(*comm);
    for (const kernels::Copy& copy : copies) {
      if (copy.bytes != 0) copier.copy(copy);
    }
    copier.finish();
  } catch (const std::exception&) {
    if (comm->health().broken()) throw;
    throw comm->health().fail(Failure::current());
  }
  return earlier;
}

}  // namespace tilewire
