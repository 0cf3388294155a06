// An all-gather made of windows and signals: each rank's number travels round a ring.
//
//   tilewire run -n 3 -- ./ring
#include <cstdlib>
#include <iostream>
#include <print>
#include <tilewire.hpp>

int main() try {
  const tilewire::Comm comm = tilewire::init();
  const int rank = comm.rank();
  const int size = comm.size();
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;

  // Every rank has a slot for every rank's number.
  const tilewire::Window window = comm.window(size * sizeof(int));
  int* slots = window.data<int>();
  slots[rank] = 100 + rank;

  for (int step = 1; step < size; ++step) {
    // Pass on the newest number. Whoever sees the signal also sees the put.
    const int newest = (rank + size + 1 - step) % size;
    window.put_signal(next, newest * sizeof(int), &slots[newest], sizeof(int));
    window.wait(previous, step);
  }

  bool right = true;
  for (int peer = 0; peer < size; ++peer) right = right && slots[peer] == 100 + peer;
  std::println("rank {} of {}: the gathered numbers are {}", rank, size, right ? "right" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
