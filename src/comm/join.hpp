// Makes communicators. Every rank gets one, or every rank gets the same failure.
#pragma once

#include <functional>
#include <memory>

#include "base/patience.hpp"
#include "base/settings.hpp"
#include "bootstrap/invitation.hpp"
#include "comm/collective.hpp"
#include "comm/communicator.hpp"

namespace tilewire {

// A `patience` with no timeout gets the settings'. With a fault in them, a rank still comes to the
// meeting, to tell the others.
std::shared_ptr<Communicator> join(const std::function<Invitation(const Settings&)>& invite,
                                   const Settings& settings, Patience patience);

// Null for a negative color.
std::shared_ptr<Communicator> split(Collective& call, int color, int key);

}  // namespace tilewire
