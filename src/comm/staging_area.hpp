// A communicator's memory for streams, which all its layers share. See kernels::Staging.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tilewire/kernels/staging.hpp"
#include "transports/shm/arena.hpp"

namespace tilewire {

class Collective;

class StagingArea {
 public:
  // Part of a collective call, described by `call_text`. Makes sure that every rank has the staging
  // that `wanted` describes, or one with larger slots. It is cheap if they do.
  void reserve(Collective& call, std::string_view call_text, const kernels::StagingView& wanted);

  // After a reserve for the same hosts and depth.
  [[nodiscard]] kernels::StagingView view(kernels::StagingView wanted) const {
    return {wanted.hosts, offsets_.data(), born_, slot_bytes_, wanted.depth};
  }

 private:
  shm::Block block_;
  std::vector<uint64_t> offsets_;
  uint64_t born_ = 0;
  size_t slot_bytes_ = 0;
};

}  // namespace tilewire
