// Launches a kernel that was compiled outside the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "comm/collective.hpp"
#include "tilewire/host/link.hpp"

namespace tilewire {

// A checked tw_kernel.
struct UserKernel {
  std::string_view name;
  uint32_t cores;
  size_t state_bytes;
  size_t scratch_bytes;
  size_t shared_bytes;
  const void* args;
  void (*start)(void* state, const tw_core* core, const void* args);
  int (*step)(void* state, const tw_core* core);
  void* gpu_function;  // in place of those two
};

void launch(Collective& call, const UserKernel& kernel);

}  // namespace tilewire
