// One rank's part in a group of ranks: its arena, its links to the peers, its cores, its health.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/patience.hpp"
#include "base/settings.hpp"
#include "base/transport.hpp"
#include "bootstrap/address.hpp"
#include "comm/copies.hpp"
#include "comm/gpu.hpp"
#include "comm/health.hpp"
#include "comm/link.hpp"
#include "comm/queue_pairs.hpp"
#include "comm/staging_area.hpp"
#include "comm/topology.hpp"
#include "devices/cpu/device.hpp"
#include "devices/sim/device.hpp"
#include "transports/shm/arena.hpp"
#include "transports/shm/distance.hpp"

namespace tilewire {

class Background;

// What a communicator passes on to those split from it.
struct Heritage {
  Settings settings;
  Patience patience;
  cpu::Budget budget;
  std::shared_ptr<sim::World> world;  // null unless the device is sim
  Digest session{};                   // a secret of all the ranks'
  Address address{};                  // this rank's, if there is a network
};

class Communicator {
 public:
  struct Parts {
    Heritage heritage;
    Link link;
    std::vector<shm::Mapping> peer_mappings;
    std::shared_ptr<shm::Arena> arena;
    std::unique_ptr<Transport> network;  // the link's
    Health::Lifelines lifelines;
    uint64_t identity;  // equal on all ranks
    std::unique_ptr<Gpu> gpu;
    Topology topology;
  };

  explicit Communicator(Parts parts);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const { return static_cast<int>(link_.rank()); }
  [[nodiscard]] int size() const { return static_cast<int>(link_.size()); }
  [[nodiscard]] const Heritage& heritage() const { return heritage_; }
  [[nodiscard]] const Link& link() const { return link_; }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  // Null if this rank maps every peer's arena.
  [[nodiscard]] Transport* network() const { return network_.get(); }
  // In the memory of the device.
  [[nodiscard]] shm::Arena& arena() const { return gpu_ ? *gpu_->arena() : *arena_; }
  [[nodiscard]] Health& health() { return health_; }
  [[nodiscard]] cpu::Device& device() { return device_; }
  [[nodiscard]] Copies& copies() { return copies_; }
  [[nodiscard]] QueuePairs& queue_pairs() { return queue_pairs_; }
  [[nodiscard]] Background& background() { return *background_; }
  // Each is null unless the kernels run on it instead.
  [[nodiscard]] sim::Device* sim() { return sim_.get(); }
  [[nodiscard]] Gpu* gpu() const { return gpu_.get(); }
  // For collective calls only.
  [[nodiscard]] shm::Distance& distance() { return distance_; }
  // The same. Layers that count every rank as a host have one of their own.
  [[nodiscard]] StagingArea& staging(bool by_rank) { return staging_[by_rank ? 1 : 0]; }

  // Fails if the communicator is broken, or a peer has died or given up.
  void check();
  void abort();

  // For puts outside the library's own kernels, which the next barrier must see to have landed.
  // Relaxed, here and in Collective::barrier: the caller orders its put and its barrier.
  void note_puts() { has_put_.store(true, std::memory_order_relaxed); }
  // Ahead of leaving: gives what is on its way to other hosts the time to land.
  void deliver();

  // Fails on a GPU, where `what` is missing.
  void require_host(const char* what) const;

  // For a collective call.
  shm::Block take(size_t bytes) { return gpu_ ? gpu_->allocate(bytes) : arena_->allocate(bytes); }
  // For the caller. A broken communicator gives out nothing: peers may still write what it freed.
  shm::Block allocate(size_t bytes);
  void trim();
  // Whether some thread is in a collective call. Relaxed: only a hint.
  [[nodiscard]] bool busy() const { return in_collective_.load(std::memory_order_relaxed); }

  // Keeps a block that peers may still use until `done_with(peer)` holds for each, or it has
  // closed.
  void retire(shm::Block block, std::function<bool(int peer)> done_with);
  // Recycles the retired blocks that no peer can use any more.
  void sweep();

 private:
  friend class Collective;

  struct Retired {
    shm::Block block;
    std::function<bool(int)> done_with;
  };

  [[nodiscard]] std::unique_ptr<sim::Device> simulate(uint64_t identity);

  Heritage heritage_;
  Topology topology_;
  Link link_;
  std::vector<shm::Mapping> peer_mappings_;
  std::shared_ptr<shm::Arena> arena_;
  std::unique_ptr<Gpu> gpu_;
  QueuePairs queue_pairs_{*this};       // before the network, which may hold its loans
  std::array<StagingArea, 2> staging_;  // Outlives whatever sends from it.
  std::unique_ptr<Transport> network_;
  Health health_;
  cpu::Device device_;
  std::unique_ptr<sim::Device> sim_;
  shm::Distance distance_;
  std::atomic<bool> in_collective_{false};
  std::atomic<bool> has_put_{false};

  std::mutex retired_mutex_;
  std::vector<Retired> retired_;
  std::atomic<bool> any_retired_{false};

  Copies copies_;
  std::unique_ptr<Background> background_;
};

}  // namespace tilewire
