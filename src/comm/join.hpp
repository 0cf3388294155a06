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

// A `patience` with no timeout gets the settings'.
std::shared_ptr<Communicator> join(const std::function<Invitation(const Settings&)>& invite,
                                   Patience patience);

// Null for a negative color.
std::shared_ptr<Communicator> split(Collective& call, int color, int key);

}  // namespace tilewire
