#pragma once

#include <hwloc.h>

#include <memory>
#include <string>

namespace tilewire::cli {

// The part of the machine that this process's affinity allows.
class Topology {
 public:
  Topology();

  [[nodiscard]] int count(hwloc_obj_type_t type) const;
  [[nodiscard]] std::string processor() const;

  // Cores are shared out evenly among ranks. If they are too few, hardware threads are, and if
  // those are too few as well, ranks take them round-robin.
  [[nodiscard]] int share_size(int rank, int ranks) const { return share(rank, ranks).count; }
  // Confines this process to a rank's share.
  void bind(int rank, int ranks) const;

 private:
  struct Share {
    hwloc_obj_type_t type;
    int first;
    int count;
  };
  [[nodiscard]] Share share(int rank, int ranks) const;

  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> topology_;
};

}  // namespace tilewire::cli
