// Who this rank is and which job it belongs to: from a launcher, a unique id, or an all-gather.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "base/fork.hpp"
#include "base/hash.hpp"
#include "base/settings.hpp"
#include "bootstrap/address.hpp"

namespace tilewire {

// Changes with anything that ranks must agree on: messages, arena layout, kernels.
inline constexpr uint32_t kProtocol = 2;

// Rank 0 holds three descriptors for each rank while they join.
inline constexpr int kMaxRanks = 1024;

struct UniqueId {
  uint64_t magic;
  Digest host;
  Digest job;

  static UniqueId create();
};

struct Invitation {
  // Where ranks meet that may be on several hosts.
  struct Root {
    Address address;
    Digest secret{};
    std::shared_ptr<Fd> listener{};  // rank 0's, if it listens already
  };
  // The caller's own: `bytes` from each rank.
  using AllGather = std::function<void(const void* own, void* all, size_t bytes)>;

  int rank = 0;
  int size = 1;
  Digest job{};  // names it among the jobs of one host
  std::optional<Root> root{};

  static Invitation from_launcher(const Settings& settings);
  static Invitation from_id(const UniqueId& id, int rank, int size, const Settings& settings);
  static Invitation from_all_gather(const AllGather& all_gather, int rank, int size,
                                    const Settings& settings);
};

// Tells `tilewire run` that this rank fails only because a peer did. Exit order cannot show that:
// a rank may leave its communicator seconds before its process ends.
void excuse_to_launcher(const Settings& settings);

// The launcher that from_launcher would follow, or "none".
const char* launcher_name();

}  // namespace tilewire
