// Who this rank is and which job it belongs to: from a launcher, a unique id, or an all-gather.
#pragma once

#include <cstdint>
#include <functional>

#include "base/hash.hpp"
#include "base/settings.hpp"

namespace tilewire {

// Changes with anything that ranks must agree on: messages, arena layout, kernels.
inline constexpr uint32_t kProtocol = 1;

// Rank 0 holds three descriptors for each rank while they join.
inline constexpr int kMaxRanks = 1024;

struct UniqueId {
  uint64_t magic;
  Digest host;
  Digest job;

  static UniqueId create();
};

struct Invitation {
  int rank = 0;
  int size = 1;
  Digest job{};

  static Invitation from_launcher(const Settings& settings);
  static Invitation from_id(const UniqueId& id, int rank, int size);
  // `all_gather(mine, everyone's)` is the caller's own.
  static Invitation from_all_gather(
      const std::function<void(const UniqueId&, UniqueId*)>& all_gather, int rank, int size);
};

// Tells `tilewire run` that this rank fails only because a peer did. Exit order cannot show that:
// a rank may leave its communicator seconds before its process ends.
void excuse_to_launcher(const Settings& settings);

// The launcher that from_launcher would follow, or "none".
const char* launcher_name();

}  // namespace tilewire
