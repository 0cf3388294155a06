// The steps by which a rank that joins gets its GPU, with a meeting after each.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/fork.hpp"
#include "base/hash.hpp"
#include "base/settings.hpp"
#include "bootstrap/meeting.hpp"
#include "comm/gpu.hpp"

namespace tilewire {

class GpuJoiner {
 public:
  // What a rank tells the others.
  struct Profile {
    cuda::Uuid uuid{};
    Digest process{};
    uint64_t arena_bytes = 0;
  };

  // Opens the GPU. `settings` then name it, for those who inherit them.
  GpuJoiner(Settings& settings, int rank, int size);

  [[nodiscard]] const Profile& profile() const { return profile_; }

  // The descriptor of this rank's arena.
  Letter share(std::vector<Profile> profiles);

  // `settings` then hold this rank's share of the GPU.
  std::unique_ptr<Gpu> assemble(Settings& settings, std::span<const Letter> letters);

 private:
  int rank_;
  std::shared_ptr<cuda::Card> card_;
  Profile profile_;
  std::vector<Profile> profiles_;
  size_t arena_bytes_ = 0;
};

}  // namespace tilewire
