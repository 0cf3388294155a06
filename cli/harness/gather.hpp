#pragma once

#include <tilewire.hpp>
#include <type_traits>
#include <vector>

namespace tilewire::harness {

// Collective: every rank's `values`, by rank. All ranks give equally many.
template <class T>
  requires std::is_trivially_copyable_v<T>
std::vector<std::vector<T>> gather(const Comm& comm, const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  const Window window = comm.window(bytes);
  window.put(comm.rank(), 0, values.data(), bytes);
  comm.barrier();
  std::vector<std::vector<T>> all(comm.size(), values);
  for (int rank = 0; rank < std::ssize(all); ++rank) window.get(rank, 0, all[rank].data(), bytes);
  comm.barrier();
  return all;
}

template <class T>
std::vector<T> gather_one(const Comm& comm, const T& value) {
  std::vector<T> all;
  for (const auto& rank : gather(comm, std::vector{value})) all.push_back(rank.front());
  return all;
}

}  // namespace tilewire::harness
