// A crew of CPU threads: the caller that waits, and spares. No thread is kept for the poller: an
// idle worker steps it, and busy ones do between tasks.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <thread>

#include "base/spin_lock.hpp"
#include "scheduler/crew.hpp"
#include "scheduler/watch.hpp"
#include "scheduler/worker.hpp"
#include "tilewire/host/coherent.hpp"

namespace tilewire::scheduler {

class Threads final : public Crew {
 public:
  Threads(std::shared_ptr<Communicator> comm, Board& board,
          std::span<const tw_condition_kind> kinds, uint32_t workers);
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() override { dismiss(); }

  bool work_until(const Goal& goal, int64_t timeout_ns, Wait& wait) override;
  void disband() override;

 private:
  using Core = host::CoherentOps;
  class Caller;
  class Nap;

  struct alignas(kernels::control::kSpacing) Seat {
    Seat(Board& board, const Kinds& kinds, uint64_t start) : worker(board, kinds, start) {}

    Worker worker;
    uint32_t stride = 1;  // tasks between looks at the clock
    uint32_t until_look = 1;
    int64_t looked_ns = 0;
    int64_t polled_ns = 0;
    std::thread thread;
    alignas(kernels::control::kSpacing) Bell bell;
  };

  void attend(const Goal& goal, Caller& caller);
  void serve(Seat& seat);
  void dismiss();

  template <class Wants>
  bool run_one(Seat& seat, Shift& shift, Wants wants);
  int64_t look(Seat& seat);
  bool try_poll(int64_t now, size_t count, size_t newest);
  void rest(Idler& idler, Bell& own_bell, Caller* caller);
  std::optional<int64_t> keep_watch(int64_t now, int64_t waited_ns, bool sleepy);

  cpu::Waiting waiting_;
  Bell& ranks_bell_;        // which peers and engines ring
  std::deque<Seat> seats_;  // The first is for callers.
  alignas(kernels::control::kSpacing) SpinLock watch_lock_;
  Watch<Core> watch_;
};

}  // namespace tilewire::scheduler
