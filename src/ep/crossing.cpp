#include "ep/crossing.hpp"

#include <algorithm>
#include <ranges>

#include "comm/queue_pairs.hpp"
#include "tilewire/kernels/blocks.hpp"
#include "tilewire/kernels/stream_dispatch.hpp"

namespace tilewire::ep {
namespace {
