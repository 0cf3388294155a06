// One rank's part in a simulation. The ranks are real processes, which take seeded turns.
//
// Actors move only while every rank is inside run(), and a rank whose wait is over leaves at once.
// So one thread of the whole job runs at a time, and the seed decides which. That cannot last once
// a rank fails, stays outside too long, or calls from two threads: the ranks then run *free*, on
// the real clock.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/log.hpp"
#include "base/supervisor.hpp"
#include "devices/sim/actor.hpp"
#include "devices/sim/guards.hpp"
#include "devices/sim/stage.hpp"

namespace tilewire::sim {

class World {
  struct Member {
    Actor* actor;
    const Owner* owner;
    uint64_t blocked_at = 0;  // an epoch
    bool stepping = false;
    bool done = false;
  };

 public:
  struct Options {
    uint32_t rank;
    uint32_t size;
    uint64_t seed;
    std::string dropped_guard;
    int64_t timeout_ns;  // the communicator's
    Log log;
  };

  // Keeps an actor in the simulation. As a member of that actor, it comes last.
  class Part {
   public:
    Part(World& world, Actor& actor, const Owner& owner);
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part();

   private:
    World& world_;
    std::list<Member>::iterator member_;
  };

  // Keeps this rank's other threads out of the World. Actors have it as they step.
  class Lock {
   public:
    explicit Lock(World& world) : world_(world) { world.lock(1); }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { world_.unlock(1); }

   private:
    World& world_;
  };

  World(std::shared_ptr<Stage> stage, Options options);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  // Steps this rank's actors, in turn with the other ranks, until `done`. A step may call this too.
  void run(const std::function<bool()>& done, const Owner& owner, Supervisor& supervisor);
  // Waits until `size` ranks have called it with this `group`, and lets them leave together. False,
  // at once, if it is called from a step.
  bool gather(uint64_t group, uint32_t size, const Owner& owner, Supervisor& supervisor);

  // A sentence on who waited where, if nothing could move after `since_ns`; otherwise empty.
  [[nodiscard]] std::string deadlock_since(int64_t since_ns) const;

  // These five are for any thread.

  // Says why on standard error, unless the reason is null because a failure will.
  void run_free(const char* reason, int64_t waited_ns = 0);
  void stir();
  [[nodiscard]] int64_t now_ns() const;
  [[nodiscard]] bool free() const;
  [[nodiscard]] uint64_t seed() const { return options_.seed; }

  // The rest need the Lock.

  // A number below `bound`. For a run to replay, no draw may depend on an address.
  uint64_t draw(uint64_t bound) { return random_() % bound; }
  [[nodiscard]] Guards& guards() { return guards_; }
  // A digest of when this rank's actors stepped.
  [[nodiscard]] uint64_t trace() const { return trace_; }

  [[nodiscard]] uint32_t rank() const { return options_.rank; }
  [[nodiscard]] std::span<Seat> seats() const { return {stage_->seats(), options_.size}; }

 private:
  class Visit;

  [[nodiscard]] Seat& seat() const { return seats()[rank()]; }
  [[nodiscard]] bool has_turn() const;
  [[nodiscard]] uint64_t epoch() const;
  void lock(int times);
  void unlock(int times);

  void attend(Presence presence);

  Member* choose_actor();
  bool step(Member& member);
  void report_idle();
  void pass_turn();
  bool let_parked_go(bool still);
  bool skip_to_alarm();

  std::shared_ptr<Stage> stage_;
  Options options_;
  std::mt19937_64 random_;
  uint64_t stickiness_;  // How many steps, on average, follow each other on one rank or actor.
  Guards guards_;
  uint64_t trace_ = 0;

  std::recursive_mutex mutex_;
  int lock_depth_ = 0;
  int visits_ = 0;
  std::thread::id visitor_;
  std::list<Member> members_;
  Member* latest_ = nullptr;
  std::vector<Member*> untried_;  // in the epoch `listed_at_`
  uint64_t listed_at_ = 0;
};

}  // namespace tilewire::sim
