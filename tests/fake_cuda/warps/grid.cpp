#include "fake_cuda/warps/grid.hpp"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

namespace tilewire::fake {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = size_t{32} << 10;

// For the compiler's own setjmp, which unlike swapcontext makes no system call.
using Jump = std::array<void*, 5>;

[[noreturn, gnu::noinline]] void jump(Jump& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noinline]] void leave(Jump& from, const std::function<void()>& away) {
  if (__builtin_setjmp(from.data()) == 0) away();
}

[[noreturn]] void object(const char* what, int first = 0, int second = 0) {
  static_cast<void>(std::fprintf(stderr, "device code: %s (lines %d, %d)\n", what, first, second));
  std::abort();
}

struct Fiber {
  Position position{};
  Jump resume{};
  bool started = false;
  bool ended = false;
  const uint32_t* awaited = nullptr;
  uint32_t seen = 0;
};

struct Meeting {
  uint32_t held = 0;
  unsigned present = 0;

  void attend(unsigned members) {
    if (++present != members) {
      await_change(held);
      return;
    }
    present = 0;
    ++held;
  }
};

struct Warp {
  Meeting meeting;
  int line = 0;
  std::array<std::array<uint64_t, kLanes>, 2> values{};  // A lane may be one meeting ahead.
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::vector<Warp> warps;
  Meeting meeting;
  Jump scheduler{};
  Fiber* running = nullptr;
};

thread_local Block block;

void begin() {
  (*block.kernel)();
  block.running->ended = true;
  jump(block.scheduler);
}

void start(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, begin, 0);
  setcontext(&context);
}

void run_block(Position position, unsigned threads, const std::function<void()>& kernel,
               const std::atomic<bool>& killed) {
  block.kernel = &kernel;
  block.warps.resize(threads / kLanes);
  const auto stacks = std::make_unique_for_overwrite<char[]>(threads * kStackBytes);
  std::vector<Fiber> fibers(threads, {position});
  std::vector<Fiber*> live;
  for (Fiber& fiber : fibers) {
    fiber.position.thread.x = live.size();
    live.push_back(&fiber);
  }
  std::ranges::shuffle(live, std::mt19937(position.block.x));
  for (unsigned sweep = 0; !live.empty() && !killed; ++sweep) {
    bool ran = false;
    for (Fiber* fiber : live) {
      if (fiber->awaited != nullptr && *fiber->awaited == fiber->seen) continue;
      ran = true;
      block.running = fiber;
      leave(block.scheduler, [&] {
        if (std::exchange(fiber->started, true)) jump(fiber->resume);
        start(&stacks[fiber->position.thread.x * kStackBytes]);
      });
    }
    if (!ran) object("all threads of a block wait", block.warps[0].line, block.warps.back().line);
    std::erase_if(live, [](const Fiber* fiber) { return fiber->ended; });
    if (sweep % 3 == 0) std::ranges::reverse(live);
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
              const std::atomic<bool>& killed) {
  std::vector<std::jthread> running;
  running.reserve(blocks);
  for (unsigned index = 0; index < blocks; ++index) {
    running.emplace_back(run_block, Position{{}, {index}, {blocks}}, threads, std::cref(kernel),
                         std::cref(killed));
  }
}

const Position& position() { return block.running->position; }

const std::array<uint64_t, kLanes>& meet_warp(uint64_t value, int line) {
  const unsigned thread = position().thread.x;
  Warp& warp = block.warps[thread / kLanes];
  if (warp.meeting.present != 0 && warp.line != line) object("lanes part ways", warp.line, line);
  warp.line = line;
  auto& values = warp.values[warp.meeting.held % 2];
  values[thread % kLanes] = value;
  warp.meeting.attend(kLanes);
  return values;
}

void meet_block() { block.meeting.attend(block.warps.size() * kLanes); }

void await_change(const uint32_t& word) {
  Fiber& fiber = *block.running;
  fiber.awaited = &word;
  fiber.seen = word;
  leave(fiber.resume, [] { jump(block.scheduler); });
  fiber.awaited = nullptr;
}

}  // namespace tilewire::fake
