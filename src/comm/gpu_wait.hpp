// How the host waits for a GPU, which cannot wake it: it polls, ever more seldom.
#pragma once

#include <cstdint>
#include <functional>

#include "comm/communicator.hpp"
#include "comm/wait.hpp"

namespace tilewire {

// As Wait::run. A failure of `ready` breaks the communicator.
bool poll_gpu(Communicator& comm, Wait& wait, int64_t timeout_ns,
              const std::function<bool()>& ready);

// Waits for the GPU to reach its mark. Any failure breaks the communicator.
void await_mark(Communicator& comm);

}  // namespace tilewire
