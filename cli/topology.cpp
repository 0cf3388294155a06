#include "topology.hpp"

#include "posix.hpp"

namespace tilewire::cli {
namespace {

using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

CpuSet empty_set() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

}  // namespace

Topology::Topology() : topology_(nullptr, hwloc_topology_destroy) {
  const char* const what = "cannot read the machine's topology";
  hwloc_topology_t topology = nullptr;
  checked(hwloc_topology_init(&topology), what);
  topology_.reset(topology);
  checked(hwloc_topology_load(topology), what);
  const CpuSet allowed = empty_set();
  checked(hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_THREAD), what);
  checked(hwloc_topology_restrict(topology, allowed.get(), HWLOC_RESTRICT_FLAG_REMOVE_CPULESS),
          what);
}

int Topology::count(hwloc_obj_type_t type) const {
  return hwloc_get_nbobjs_by_type(topology_.get(), type);
}

std::string Topology::processor() const {
  hwloc_obj_t package = hwloc_get_obj_by_type(topology_.get(), HWLOC_OBJ_PACKAGE, 0);
  const char* model = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : nullptr;
  const std::string name = model ? model : "unknown";
  return name.substr(0, name.find_last_not_of(' ') + 1);
}

Topology::Share Topology::share(int rank, int ranks) const {
  const hwloc_obj_type_t type = ranks <= count(HWLOC_OBJ_CORE) ? HWLOC_OBJ_CORE : HWLOC_OBJ_PU;
  const int units = count(type);
  if (ranks > units) return {type, rank % units, 1};
  const int first = rank * units / ranks;
  return {type, first, ((rank + 1) * units / ranks) - first};
}

void Topology::bind(int rank, int ranks) const {
  const Share own = share(rank, ranks);
  const CpuSet cpus = empty_set();
  for (int unit = own.first; unit < own.first + own.count; ++unit) {
    hwloc_bitmap_or(cpus.get(), cpus.get(),
                    hwloc_get_obj_by_type(topology_.get(), own.type, unit)->cpuset);
  }
  checked(hwloc_set_cpubind(topology_.get(), cpus.get(), HWLOC_CPUBIND_THREAD),
          "cannot bind a rank to its cores (try --no-bind)");
}

}  // namespace tilewire::cli
