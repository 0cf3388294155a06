#include "comm/staging_area.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/collective.hpp"

namespace tilewire {

void StagingArea::reserve(Collective& call, std::string_view call_text,
                          const kernels::StagingView& wanted) {
  // Tags would wrap after twice this many exchanges, so by then the staging is made anew.
  constexpr uint64_t kLifetime = uint64_t{1} << (63 - kernels::StagingView::kStepBits);
  if (wanted.slot_bytes <= slot_bytes_ && call.sequence() - born_ < kLifetime) return;

  Communicator& comm = call.comm();
  kernels::StagingView next = wanted;
  next.slot_bytes = std::max(wanted.slot_bytes, slot_bytes_);
  shm::Block block;
  const Signature signature = call.prepare([&] {
    block = comm.take(kernels::Staging(next, comm.rank(), 0).bytes() +
                      kernels::StagingView::kAlignment);
    std::memset(block.data(), 0, block.bytes());
    return Signature(fmt::format("{}, to set up lanes of {} slots of {} bytes{}", call_text,
                                 next.depth, next.slot_bytes,
                                 comm.sim() != nullptr ? " (see TILEWIRE_SIM_CORES)" : ""));
  });
  // A peer's notice follows all that it has sent, so nothing more can come to the old block.
  offsets_ = call.all_gather(
      signature, uint64_t{kernels::round_up(block.offset(), kernels::StagingView::kAlignment)});
  block_ = std::move(block);
  born_ = call.sequence();
  slot_bytes_ = next.slot_bytes;
}

}  // namespace tilewire
