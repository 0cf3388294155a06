// Copies to and from windows on other hosts. No engine reaches those, so the caller makes them.
#pragma once

#include <memory>
#include <span>

#include "comm/copies.hpp"

namespace tilewire {

// Whether any address in `copies` is one that Window::address gave for another host.
bool leaves_host(const Communicator& comm, std::span<const kernels::Copy> copies);

// Makes them in order, after this thread's earlier ones. The event has ended. A failure breaks the
// communicator.
Event copy_across_hosts(const std::shared_ptr<Communicator>& comm,
                        std::span<const kernels::Copy> copies);

}  // namespace tilewire
