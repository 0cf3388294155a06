// Defers on a copy. Each rank fetches the next rank's numbers block by block, and sums a block as
// soon as it has come. The order follows from the buffers that the tasks name.
//
//   tilewire run -n 3 -- ./deferred_copy
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <print>
#include <tilewire.hpp>
#include <vector>

int main() try {
  constexpr int64_t kBlock = 4096;
  constexpr int64_t kCount = 8 * kBlock;
  constexpr size_t kBlockBytes = kBlock * sizeof(int64_t);

  const tilewire::Comm comm = tilewire::init();
  const int next = (comm.rank() + 1) % comm.size();
  const tilewire::Window window = comm.window(kCount * sizeof(int64_t));
  std::iota(window.data<int64_t>(), window.data<int64_t>() + kCount, comm.rank());
  comm.barrier();

  std::vector<int64_t> fetched(kCount);
  int64_t total = 0;
  const tilewire::Scheduler scheduler(comm);
  for (int64_t first = 0; first < kCount; first += kBlock) {
    int64_t* block = &fetched[first];
    // This returns at once, but ends only when the engine has written the block.
    scheduler.submit(tilewire::TaskSpec("fetch").writes(block, kBlockBytes), [&, block, first] {
      comm.copy(block, window.at(next, first * sizeof(int64_t)), kBlockBytes).defer();
    });
    scheduler.submit(
        tilewire::TaskSpec("sum").reads(block, kBlockBytes).writes(&total, sizeof(total)),
        [&, block] { total = std::accumulate(block, block + kBlock, total); });
  }
  scheduler.wait();

  const bool right = total == (kCount * next) + (kCount * (kCount - 1) / 2);
  std::println("rank {} of {}: the fetched numbers are {}", comm.rank(), comm.size(),
               right ? "right" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
