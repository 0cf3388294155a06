// Holds a rank at an exact point inside a call: where it first touches a page of its arguments.
#pragma once

#include <functional>

#include "tilewire.h"

namespace tilewire::test {

// The first access to a page in the middle of the contiguous `matrix` runs `action` on the thread
// that made it, and then goes ahead. Once per process.
void set_tripwire(const tw_matrix& matrix, std::function<void()> action);

}  // namespace tilewire::test
