// A crew on the sim device: each worker and the poller has a simulated core, and no thread.
#pragma once

#include "scheduler/crew.hpp"

namespace tilewire::scheduler {

// The machine's cores do not limit `workers`, so that a seed replays anywhere.
std::shared_ptr<Crew> hire_actors(const std::shared_ptr<Communicator>& comm, Board& board,
                                  std::span<const tw_condition_kind> kinds, uint32_t workers);

}  // namespace tilewire::scheduler
