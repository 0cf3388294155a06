// The part of joining that only ranks on several hosts go through.
#pragma once

#include <memory>
#include <vector>

#include "base/patience.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/mesh.hpp"
#include "comm/topology.hpp"
#include "transports/ucx/library.hpp"

namespace tilewire {

class NetworkJoiner {
 public:
  // Loads UCX, and listens at `address`. `session` is a secret of all the ranks'.
  NetworkJoiner(int rank, const Topology& topology, const Address& address, const Digest& session);

  // Where this rank listens.
  [[nodiscard]] Letter share() const;

  // Collective, with every rank's letter.
  void connect(const std::vector<Letter>& letters, const Patience& patience);

  // After connect, once each.
  [[nodiscard]] std::unique_ptr<Transport> start(const ucx::Landing& landing);
  [[nodiscard]] std::vector<std::unique_ptr<Socket>> lifelines() {
    return std::move(mesh_.sockets);
  }

 private:
  int rank_;
  const Topology& topology_;
  Digest session_;
  Fd listener_;
  std::unique_ptr<ucx::Worker> worker_;
  Mesh mesh_;
};

}  // namespace tilewire
