#pragma once

#include <cstddef>
#include <cstdint>

#include "harness/contender.hpp"

namespace tilewire::bench {

// MPI_Init, with tuned settings wherever the environment has none.
void start_mpi();

// As a size of dispatch's pieces: all rows for a peer in one message, together with their routing.
constexpr size_t kJoined = SIZE_MAX;

// The most that one message carries in each direction. Small pieces are used while they are still
// in the cache; large ones need fewer hand-shakes.
struct Pieces {
  size_t dispatch_bytes;
  size_t combine_bytes;
  bool spares_link;  // No row goes to another host only to save packing.
};

// Dispatch and combine over two-sided MPI. A token crosses once to each rank that needs it and
// comes back as one partial sum. A rank's own tokens never pass through MPI, and no round
// allocates.
harness::Entrant mpi_entrant(Pieces pieces);

}  // namespace tilewire::bench
