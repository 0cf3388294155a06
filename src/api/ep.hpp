// What the blocking and the split forms of dispatch and combine share.
#pragma once

#include <memory>

#include "ep/calls.hpp"
#include "tilewire.h"

namespace tilewire::api {

// Fails unless the layer is one of `comm`.
std::shared_ptr<ep::Layer> layer_of(const std::shared_ptr<Communicator>& comm, tw_ep handle);

// Describes a dispatch's result, and gives it handles.
void hand_over(ep::Dispatched result, tw_dispatched* dispatched);

}  // namespace tilewire::api
