// What the ranks of a process share of one GPU. It is kept until the process ends, because loading
// or unloading kernels waits for those that run, which may be waiting for this thread.
#pragma once

#include <cuda.h>

#include <array>
#include <memory>

#include "devices/cuda/card.hpp"

namespace tilewire::cuda {

struct Loaded {
  Card::Facts facts{};
  CUdevice device = 0;
  CUcontext context = nullptr;  // the primary one, which the runtime and torch use
  std::array<CUfunction, kEntries> entries{};
};

Uuid uuid_of(CUdevice device);
std::unique_ptr<Card> open_card(const Loaded& gpu);

}  // namespace tilewire::cuda
