// The module's kernels, for the host's compiler.
#include "fake_cuda/warps/language.hpp"
// This must come second.
#include "devices/cuda/module/kernels.cu"
