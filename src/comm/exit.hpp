#pragma once

#include <memory>

namespace tilewire {

class Communicator;

// If the process exits with `comm` open, what it has sent is delivered first, as shared memory
// would keep it, and its network stops before UCX is unloaded.
void settle_at_exit(const std::shared_ptr<Communicator>& comm);

}  // namespace tilewire
