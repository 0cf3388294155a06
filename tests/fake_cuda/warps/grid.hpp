// Runs device code on the host: a block is a thread, and each of its GPU threads a coroutine.
//
// Lanes run apart, in a shuffled order, until they meet at a warp-wide call. So a missing
// __syncwarp shows, and lanes that meet at different calls, or never, end the process with a
// message. It says nothing about memory ordering.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

namespace tilewire::fake {

struct Index {
  unsigned x;
};

struct Position {
  Index thread;
  Index block;
  Index grid;
};

// Ends early if `killed`.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
              const std::atomic<bool>& killed);

// The rest is for the kernel.

const Position& position();

// What each lane of the warp brings to the call at `line`.
const std::array<uint64_t, 32>& meet_warp(uint64_t value, int line);
void meet_block();

// Lets the block's other threads run until one of them has changed `word`.
void await_change(const uint32_t& word);

}  // namespace tilewire::fake
