#include "comm/network_joiner.hpp"

#include <cstring>
#include <optional>

#include "bootstrap/tcp.hpp"

namespace tilewire {

NetworkJoiner::NetworkJoiner(int rank, const Topology& topology, const Address& address,
                             const Digest& session)
    : rank_(rank),
      topology_(topology),
      session_(session),
      listener_(TcpSocket::open_port(address.with_port(0))),
      // The key travels in the clear, and tells nothing of the token.
      worker_(ucx::Library::get().open({static_cast<uint32_t>(rank), topology.view().ranks(),
                                        address.interface(), derive(session, "messages"),
                                        environment("TILEWIRE_TEST_RENDEZVOUS") == "1"})) {}

Letter NetworkJoiner::share() const {
  const Address address = Address::of_socket(listener_.get());
  Letter letter;
  std::memcpy(letter.body.data(), &address, sizeof(address));
  return letter;
}

void NetworkJoiner::connect(const std::vector<Letter>& letters, const Patience& patience) {
  std::vector<std::optional<Address>> listeners(letters.size());
  for (size_t peer = 0; peer < letters.size(); ++peer) {
    if (topology_.host_of(peer) == topology_.host_of(rank_)) continue;
    std::memcpy(static_cast<void*>(&listeners[peer].emplace()), letters[peer].body.data(),
                sizeof(Address));
  }
  mesh_ = Mesh::connect(rank_, listeners, std::move(listener_), derive(session_, "lifelines"),
                        worker_->address(), patience);
}

std::unique_ptr<Transport> NetworkJoiner::start(const ucx::Landing& landing) {
  std::unique_ptr<ucx::Worker> worker = std::move(worker_);
  worker->start(landing, mesh_.cards);
  return worker;
}

}  // namespace tilewire
