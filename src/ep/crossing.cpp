#include "ep/crossing.hpp"

#include <algorithm>
#include <ranges>

#include "comm/queue_pairs.hpp"
#include "tilewire/kernels/blocks.hpp"
#include "tilewire/kernels/stream_dispatch.hpp"

namespace tilewire::ep {
namespace {

// About what a chunk holds if every token is in it. A message over TCP costs as much as copying
// 100 KiB, so it is as large as the transport sends whole; among many hosts, less bounds the lanes.
size_t chunk_bytes(const Communicator& comm, uint32_t hosts) {
  constexpr size_t kSimulated = 1 << 10;  // so that small batches wrap the lanes
  constexpr size_t kLeast = size_t{32} << 10;
  constexpr size_t kMost = size_t{250} << 10;
  constexpr size_t kForAllHosts = size_t{512} << 10;
  if (comm.heritage().world) return kSimulated;
  return std::clamp(kForAllHosts / (hosts - 1), kLeast, kMost);
}

// A lane keeps as many cores busy as it has slots. A lone one has as many again for the link.
uint32_t lane_depth(const Communicator& comm, uint32_t hosts) {
  constexpr uint32_t kMost = 64;
  const Heritage& heritage = comm.heritage();
  if (heritage.world)
    return std::clamp<uint32_t>(heritage.settings.sim_cores.value_or(0), 3, kMost);
  return std::clamp<uint32_t>((hosts == 2 ? 2 : 1) * heritage.budget.most_threads, 4, kMost);
}

// A CPU's network has one lock, so a second sender would only wait for it.
uint32_t senders(const Communicator& comm) {
  const Heritage& heritage = comm.heritage();
  return heritage.settings.senders.value_or(
      heritage.world ? (heritage.settings.sim_cores.value_or(1) + 2) / 3 : 0);
}

uint32_t tokens_in(size_t bytes, size_t token_bytes) {
  return std::max<size_t>(1, bytes / token_bytes);
}

}  // namespace

Crossing::Crossing(Communicator& comm, const kernels::Layer& sent, const kernels::Layer& returned,
                   kernels::CombineWire wire, bool per_route)
    : topology_(per_route ? Topology(std::views::iota(0, comm.size())) : comm.topology()),
      per_route_(per_route),
      wire_(wire),
      depth_(lane_depth(comm, topology_.hosts())) {
  wire_.framed = comm.queue_pairs().view(1).whole_bytes >= kernels::blocks::kBytes;
  const size_t bytes = chunk_bytes(comm, topology_.hosts());
  dispatch_tokens_ =
      tokens_in(bytes, sent.row_bytes() + (sent.top_k * (sizeof(kernels::Route) + sizeof(float))));
  // Few tokens have all their routes on one host, so whole rows get half of the room that they
  // could use.
  const size_t records = wire_.whole_rows ? (returned.top_k + 1) / 2 : 1;
  // Packed rows count in full: a chunk takes as long to make, and the link waits for the first.
  const size_t record_bytes = wire_.far(returned, 1).record_bytes(returned.dtype);
  combine_tokens_ = tokens_in(bytes, records * record_bytes);

  const size_t far = wire_.far(returned, combine_tokens_).most_bytes();
  const bool neighbours = std::cmp_less(topology_.hosts(), comm.size());
  slot_bytes_ = kernels::round_up(
      std::max({kernels::TokenChunk(sent, dispatch_tokens_).most_bytes,
                wire_.framed ? kernels::blocks::framed_bytes(far) : far,
                neighbours ? wire_.near(returned, combine_tokens_).most_bytes() : 0}),
      kernels::StagingView::kAlignment);
}

int64_t Crossing::most_tokens() const {
  constexpr int64_t kChunks = (int64_t{1} << kernels::StagingView::kStepBits) - 1;
  return kChunks * std::min(dispatch_tokens_, combine_tokens_);
}

void Crossing::reserve(Collective& call, std::string_view call_text) const {
  call.comm().staging(per_route_).reserve(call, call_text, wanted());
}

kernels::StreamArgs Crossing::streams(Communicator& comm, uint32_t chunk_tokens) const {
  const uint32_t count = senders(comm);
  return {comm.staging(per_route_).view(wanted()), chunk_tokens, count,
          comm.queue_pairs().view(std::max(count, 1U))};
}

}  // namespace tilewire::ep
