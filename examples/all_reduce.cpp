// Launches the kernel in all_reduce.hpp on CPU threads or on simulated cores.
//
//   tilewire run -n 3 -- ./all_reduce
//   TILEWIRE_DEVICE=sim tilewire run -n 3 -- ./all_reduce
#include "all_reduce.hpp"

#include <cstdlib>
#include <iostream>
#include <print>
#include <tilewire/launch.hpp>
#include <vector>

using namespace example;

int main() try {
  const tilewire::Comm comm = tilewire::init();
  const size_t rank = comm.rank();
  const size_t size = comm.size();
  const tilewire::Window window = comm.window(size * kParts * kPartBytes, kParts);
  tilewire::LaunchOptions options;
  options.name = "all-reduce";
  options.cores = kParts;
  options.scratch_bytes = size * sizeof(tw_term);

  bool right = true;
  std::vector<float> values(kParts * kPartLength);
  for (uint64_t round = 1; round <= 3; ++round) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((round * i) + rank);
    tilewire::launch<AllReduce>(comm, Args{window.view(), values.data(), round}, options);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t sum = (size * round * i) + (size * (size - 1) / 2);
      right = right && values[i] == static_cast<float>(sum);
    }
  }
  std::println("rank {} of {}: the sums on {} are {}", rank, size, comm.info().device,
               right ? "right" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
