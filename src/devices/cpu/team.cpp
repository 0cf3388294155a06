#include "devices/cpu/team.hpp"

#include <sched.h>

#include <algorithm>

#include "base/patience.hpp"
#include "base/thread.hpp"

namespace tilewire::cpu {
namespace {

// Long enough to bridge back-to-back calls, and short enough to leave the core to the experts.
constexpr int64_t kLingerNs = 100'000;
constexpr int64_t kHourNs = 3'600'000 * kNsPerMs;

}  // namespace

void Team::Worker::set(bool value) {
  // Release: pairs with the acquire in await. Hands over the job, or all that it wrote.
  has_job.store(value, std::memory_order_release);
  Bell::fence();
  bell.ring();
}

// Needs no deadline: a job's own waits have one.
void Team::Worker::await(bool value) {
  // Acquire: pairs with the release in set.
  const auto ready = [&] { return has_job.load(std::memory_order_acquire) == value; };
  for (const int64_t until = now_ns() + kLingerNs; now_ns() < until; sched_yield()) {
    if (ready()) return;
  }
  for (uint32_t ticket = bell.listen(); !ready();) ticket = bell.sleep(ticket, kHourNs);
  bell.stop_listening();
}

Team::~Team() {
  begin(workers_.size() + 1, nullptr, nullptr);
  for (Worker& worker : workers_) worker.thread.join();
}

uint32_t Team::muster(uint32_t size) {
  while (workers_.size() + 1 < size) {
    Worker& worker = workers_.emplace_back();
    try {
      worker.thread = start_thread("tilewire-work", [this, &worker, index = workers_.size()] {
        for (worker.await(true); function_ != nullptr; worker.await(true)) {
          function_(context_, index);
          worker.set(false);
        }
      });
    } catch (const std::exception&) {
      workers_.pop_back();
      break;
    }
  }
  return std::min<uint32_t>(size, workers_.size() + 1);
}

void Team::begin(uint32_t size, Function function, void* context) {
  function_ = function;
  context_ = context;
  for (uint32_t i = 0; i + 1 < size; ++i) workers_[i].set(true);
}

void Team::end(uint32_t size) {
  for (uint32_t i = 0; i + 1 < size; ++i) workers_[i].await(false);
}

}  // namespace tilewire::cpu
