#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <string_view>
#include <tilewire.hpp>

#include "harness/failure.hpp"
#include "harness/gather.hpp"

namespace tilewire::harness {

// Collective: runs the local `step`. If it throws on any rank, all ranks throw the first reason.
// Where nothing fails, this costs one barrier.
template <class Step>
void together(const Comm& comm, const Step& step) {
  using Reason = std::array<char, 2048>;
  Reason own{};
  try {
    step();
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(own.data(), own.size() - 1);
  }
  const tw_status status =
      own.front() == 0 ? tw_barrier(comm.handle())
                       : tw_reject(comm.handle(), "barrier", TW_INVALID_ARGUMENT, own.data());
  if (status != TW_INVALID_ARGUMENT) {
    throw_if_failed(status);
    return;
  }
  const std::vector<Reason> all = gather_one(comm, own);
  if (std::ranges::count(all, own) == std::ssize(all)) fail("{}", own.data());
  const auto first =
      std::ranges::find_if(all, [](const Reason& reason) { return reason.front() != 0; });
  fail("rank {}: {}", first - all.begin(), first->data());
}

}  // namespace tilewire::harness
