// The table of kinds of condition: the library's rows, and then the user's.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/background.hpp"
#include "comm/communicator.hpp"
#include "comm/copies.hpp"
#include "comm/window.hpp"
#include "scheduler/task.hpp"
#include "tilewire/kernels/poller.hpp"

namespace tilewire::scheduler {

class Kinds {
 public:
  enum : uint32_t { kCounter, kSignal, kCopy, kCall, kCompletion, kUsers };

  Kinds(const Communicator& comm, std::span<const tw_condition_kind> users);

  // These check a condition and give it its form. A `timeout_ns` of 0 means the communicator's.
  [[nodiscard]] kernels::Condition plain(const tw_condition& condition, int64_t timeout_ns) const;
  [[nodiscard]] kernels::Condition signal(std::shared_ptr<Window> window, int peer, int signal,
                                          uint64_t count, int64_t timeout_ns) const;
  [[nodiscard]] kernels::Condition copy(Event event, int64_t timeout_ns) const;
  [[nodiscard]] kernels::Condition call(Communicator& comm, const StartedCall& call,
                                        int64_t timeout_ns) const;
  static kernels::Condition completion(Task& task);

  template <class Core>
  [[nodiscard]] std::vector<kernels::Kind<Core>> table() const {
    std::vector<kernels::Kind<Core>> rows(kUsers);
    rows[kCounter] = rows[kCall] =
        rows[kCompletion] = {kernels::poll_counter<Core>, nullptr, nullptr};
    rows[kSignal] = {kernels::poll_counter<Core>, retire<Core, retire_signal>, nullptr};
    rows[kCopy] = {kernels::poll_copy<Core>, retire<Core, retire_copy>, nullptr};
    for (const User& user : users_) {
      rows.push_back({poll<Core, poll_user>, retire<Core, retire_user>, &user});
    }
    return rows;
  }

  // Whether whoever makes it hold wakes the poller. The others have to be looked at now and then.
  static bool rings(const kernels::Condition& condition) {
    return condition.kind != kCounter && condition.kind < kUsers;
  }
  // Whether another thread of the program may be what makes it hold.
  static bool is_hosts(const kernels::Condition& condition) {
    return condition.kind != kSignal && condition.kind != kCopy && condition.kind != kCall;
  }

  // Such as "counter" and "signal from rank 1".
  [[nodiscard]] std::string name(const kernels::Condition& condition) const;

 private:
  struct User {
    std::string name;
    tw_condition_kind functions;
  };

  // These fit the table to functions of the host's, which need no Core.
  template <class Core, auto Function>
  static kernels::Verdict poll(Core& /*core*/, const void* state,
                               const kernels::Condition& condition, uint64_t& seen) {
    return Function(state, condition, seen);
  }
  template <class Core, auto Function>
  static void retire(Core& /*core*/, const void* state, const kernels::Condition& condition) {
    Function(state, condition);
  }

  static void retire_signal(const void* state, const kernels::Condition& condition);
  static void retire_copy(const void* state, const kernels::Condition& condition);
  static kernels::Verdict poll_user(const void* state, const kernels::Condition& condition,
                                    uint64_t& seen);
  static void retire_user(const void* state, const kernels::Condition& condition);

  [[nodiscard]] int64_t or_default(int64_t timeout_ns) const {
    return timeout_ns != 0 ? timeout_ns : comm_.heritage().patience.timeout_ns;
  }

  const Communicator& comm_;
  std::vector<User> users_;
};

}  // namespace tilewire::scheduler
