// How a layer's tokens stream between hosts: the formats, and the sizes of chunks and lanes.
#pragma once

#include <cstdint>
#include <string_view>

#include "comm/collective.hpp"
#include "comm/topology.hpp"
#include "tilewire/kernels/stream_combine.hpp"
#include "tilewire/kernels/streams.hpp"

namespace tilewire::ep {

// All of it is equal on all ranks.
class Crossing {
 public:
  // With `per_route`, every rank counts as a host. `wire.framed` is found here.
  Crossing(Communicator& comm, const kernels::Layer& sent, const kernels::Layer& returned,
           kernels::CombineWire wire, bool per_route);

  [[nodiscard]] kernels::Hosts hosts() const { return topology_.view(); }
  [[nodiscard]] kernels::CombineWire wire() const { return wire_; }
  // As many as a tag can tell the chunks of.
  [[nodiscard]] int64_t most_tokens() const;

  // Collective, and cheap once it has been done. It comes before the first combine of each plan.
  void reserve(Collective& call, std::string_view call_text) const;

  // These may start queue pairs, and so fail.
  [[nodiscard]] kernels::StreamArgs for_dispatch(Communicator& comm) const {
    return streams(comm, dispatch_tokens_);
  }
  [[nodiscard]] kernels::StreamArgs for_combine(Communicator& comm) const {
    return streams(comm, combine_tokens_);
  }

 private:
  [[nodiscard]] kernels::StagingView wanted() const {
    return {hosts(), nullptr, 0, slot_bytes_, depth_};
  }
  [[nodiscard]] kernels::StreamArgs streams(Communicator& comm, uint32_t chunk_tokens) const;

  Topology topology_;
  bool per_route_;
  kernels::CombineWire wire_;
  uint32_t dispatch_tokens_ = 0;  // in a chunk
  uint32_t combine_tokens_ = 0;
  uint32_t depth_ = 0;
  size_t slot_bytes_ = 0;
};

}  // namespace tilewire::ep
