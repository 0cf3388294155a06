// What the kernel says this process may use.
#pragma once

#include <bitset>
#include <cstdint>

#include "base/hash.hpp"

namespace tilewire::machine {

// As many as Linux can be built for.
using CoreSet = std::bitset<8192>;

// The calling thread's affinity.
CoreSet cores();

// The tightest CPU quota of this process's cgroups, in cores; 0 if there is none.
double core_quota();

// Physical memory, or the tightest cgroup limit if that is lower.
uint64_t memory_bytes();

// How much more the system and the cgroups can give before something is killed for it.
uint64_t available_bytes();

// The last-level cache of the first core, and how many cores share it.
struct Cache {
  uint64_t bytes;
  unsigned cores;
};
Cache last_level_cache();

// Equal for processes under one kernel, which share its cores and memory.
Digest kernel_id();

// Equal for processes that can reach each other's abstract sockets.
Digest host_id();

}  // namespace tilewire::machine
