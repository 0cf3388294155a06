#include "comm/far_peers.hpp"

#include <chrono>
#include <span>
#include <thread>

#include "base/patience.hpp"

namespace tilewire {
namespace {

namespace control = kernels::control;

// A farewell may overtake the last messages, which take another connection.
constexpr int64_t kStragglersNs = 200 * kNsPerMs;

struct Farewell {
  uint64_t state = 0;
  uint64_t finished = 0;
  uint64_t sent = UINT64_MAX;  // to this peer
};

}  // namespace

void FarPeers::bid_farewell(uint64_t state) const {
  Transport* network = link_.network();
  if (network == nullptr) return;
  // Acquire: pairs with the release in ~Collective, so the counts below include that call's.
  const uint64_t finished =
      __atomic_load_n(link_.direct<uint64_t>(link_.rank(), control::kFinished), __ATOMIC_ACQUIRE);
  for (uint32_t peer = 0; peer < link_.size(); ++peer) {
    if (link_.maps(peer)) continue;
    const Farewell farewell{state, finished, network->sent(peer)};
    static_cast<void>(sockets_[peer]->send(std::as_bytes(std::span(&farewell, 1)), {}));
  }
  network->halt();
}

bool FarPeers::hear(uint32_t peer) const {
  Farewell farewell;
  std::vector<Fd> none;
  const Socket::Result result =
      sockets_[peer]->receive(std::as_writable_bytes(std::span(&farewell, 1)), none);
  if (result == Socket::Result::kAgain) return false;

  // A peer that died gave no count. It may have done its part, so calls get that time to end.
  Transport& network = *link_.network();
  for (const int64_t end = now_ns() + kStragglersNs;
       network.received(peer) < farewell.sent && !network.dropped(peer) && now_ns() < end;) {
    if (network.poll()) continue;
    if (result == Socket::Result::kDone && !network.fault(peer).empty()) break;
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  network.drop(peer);
  network.hand_over();

  // A peer has done its part only if all of it has come.
  const bool whole = network.received(peer) >= farewell.sent;
  const auto set = [&](size_t word, uint64_t value) {
    // Release: pairs with the acquires in Health::state_of and Communicator::sweep.
    __atomic_store_n(link_.direct<uint64_t>(peer, word), value, __ATOMIC_RELEASE);
  };
  set(control::kFinished, whole ? farewell.finished : 0);
  set(control::kGone, whole ? 1 : 0);
  set(control::kState, farewell.state);
  return true;
}

}  // namespace tilewire
