#include "devices/sim/world.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "base/patience.hpp"

// Atomics here are sequentially consistent. The store of a turn, or the last rank's increment of
// `present`, pairs with the load in has_turn, and hands over the Stage and all simulated memory.

namespace tilewire::sim {
namespace {

constexpr int64_t kStepNs = 1000;
// How long, in real time, all wait for a rank that is outside. It may be waiting for them.
constexpr int64_t kGraceNs = 10'000 * kNsPerMs;
// In simulated time: a rank that polls for what a parked one will do never comes to rest.
constexpr int64_t kLongestParkNs = 100 * kNsPerMs;
// Ranks that run free are not told of each other's steps, so they poll.
constexpr int64_t kFreePollNs = 200'000;

// As many of the lines, each of which starts with its newline, as fit in `bytes`.
std::string abridged(std::string lines, size_t bytes) {
  constexpr std::string_view kMore = "\n  and more";
  if (lines.size() < bytes) return lines;
  lines.resize(lines.rfind('\n', bytes - kMore.size() - 1));
  return lines += kMore;
}

std::mt19937_64 generator(uint64_t seed, uint32_t rank) {
  std::seed_seq words{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), rank};
  return std::mt19937_64(words);
}

}  // namespace

// One thread's stay inside.
class World::Visit {
 public:
  Visit(World& world, const Owner& owner, Supervisor& supervisor)
      : lock_(world), world_(world), owner_(owner), supervisor_(supervisor) {
    if (world.visits_++ == 0) {
      world.visitor_ = std::this_thread::get_id();
      world.attend(Presence::kInside);
    } else if (world.visitor_ != std::this_thread::get_id()) {
      world.run_free("two threads of a rank are waiting at once");
    }
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (--world_.visits_ != 0 || world_.seat().presence == Presence::kOutside) return;
    if (!world_.has_turn()) world_.run_free("a wait was abandoned");
    world_.stage_->turn = 0;
    --world_.stage_->present;
    world_.seat().presence = Presence::kOutside;
  }

  // Waits until `ready`, or until the ranks run free.
  template <class Ready>
  void await(Ready ready) {
    look_around();
    int64_t clock_ns = -1;
    int64_t still_since = 0;
    const auto over = [&] { return ready() || world_.free(); };
    while (!over()) {
      const int64_t now = tilewire::now_ns();
      if (clock_ns != world_.stage_->clock_ns) {
        clock_ns = world_.stage_->clock_ns;
        still_since = now;
      }
      if (now - still_since >= std::min(kGraceNs, world_.options_.timeout_ns / 2)) {
        world_.run_free("a rank has stayed outside the library too long", now - still_since);
      }
      sleep(over, kLongestSleepNs);
    }
  }

  template <class Ready>
  void sleep(Ready ready, int64_t longest_ns) {
    Bell& bell = world_.seat().bell;
    const uint32_t ticket = bell.listen();
    if (!ready()) unlocked([&] { static_cast<void>(bell.sleep(ticket, longest_ns)); });
    bell.stop_listening();
    look_around();
  }

 private:
  template <class Action>
  void unlocked(Action action) {
    struct Gap {
      World& world;
      int depth = world.lock_depth_;
      ~Gap() { world.lock(depth); }
    };
    const Gap gap{world_};
    world_.unlock(gap.depth);
    action();
  }

  void look_around() {
    if (const int64_t now = tilewire::now_ns(); now - asked_ns_ >= kLongestSleepNs) {
      asked_ns_ = now;
      unlocked([this] { supervisor_.woke(); });  // It may need a lock of the program's.
    }
    if (owner_.upset()) world_.run_free(nullptr);
  }

  const Lock lock_;
  World& world_;
  const Owner& owner_;
  Supervisor& supervisor_;
  int64_t asked_ns_ = tilewire::now_ns();
};

World::Part::Part(World& world, Actor& actor, const Owner& owner) : world_(world) {
  const Lock lock(world);
  member_ = world.members_.insert(world.members_.end(), {&actor, &owner});
  world.stir();
}

World::Part::~Part() {
  const Lock lock(world_);
  if (world_.latest_ == &*member_) world_.latest_ = nullptr;
  world_.listed_at_ = 0;
  world_.members_.erase(member_);
}

World::World(std::shared_ptr<Stage> stage, Options options)
    : stage_(std::move(stage)),
      options_(std::move(options)),
      random_(generator(options_.seed, options_.rank)),
      // Fine interleavings find some faults, and a rank that gets far ahead finds others.
      stickiness_(std::array{1, 2, 8, 64}.at(draw(4))),
      guards_(options_.dropped_guard) {}

World::~World() {
  if (guards_.met().contains(options_.dropped_guard)) stage_->dropped = true;
  attend(Presence::kLeft);
  if (++stage_->left == options_.size && !stage_->dropped && !options_.dropped_guard.empty()) {
    options_.log(LogLevel::kOff, "TILEWIRE_SIM_DROP had no effect: no rank met {}",
                 options_.dropped_guard);
  }
}

void World::lock(int times) {
  for (int i = 0; i < times; ++i) mutex_.lock();
  lock_depth_ += times;
}

void World::unlock(int times) {
  lock_depth_ -= times;
  for (int i = 0; i < times; ++i) mutex_.unlock();
}

void World::stir() { ++stage_->epoch; }

uint64_t World::epoch() const { return stage_->epoch; }

bool World::has_turn() const { return stage_->turn == rank() + 1; }

bool World::free() const { return stage_->free_origin_ns != 0; }

int64_t World::now_ns() const {
  return free() ? tilewire::now_ns() - stage_->free_origin_ns : stage_->clock_ns.load();
}

std::string World::deadlock_since(int64_t since_ns) const {
  if (stage_->deadlock_ns <= since_ns) return {};
  return fmt::format(". This is a deadlock (TILEWIRE_SIM_SEED={}):{}", seed(),
                     stage_->deadlock.view());
}

// The last rank to come starts the turns. Which one that is may be chance, so the lowest deals.
void World::attend(Presence presence) {
  seat().presence = presence;
  stir();  // The program may have written anything.
  if (++stage_->present != options_.size || free()) return;
  const auto first = std::ranges::find_if(
      seats(), [](const Seat& other) { return other.presence != Presence::kLeft; });
  if (first == seats().end()) return;
  stage_->dealing = true;
  stage_->turn = static_cast<uint32_t>(first - seats().begin()) + 1;
  Bell::fence();
  first->bell.ring();
}

void World::run_free(const char* reason, int64_t waited_ns) {
  if (free()) return;
  int64_t unset = 0;
  // Made odd, so that it is never 0.
  const int64_t origin = (tilewire::now_ns() - waited_ns - stage_->clock_ns - 1) | 1;
  if (!stage_->free_origin_ns.compare_exchange_strong(unset, origin)) return;
  if (reason != nullptr) {
    options_.log(LogLevel::kOff, "from here on, the seed does not replay this run: {}", reason);
  }
  Bell::fence();
  for (Seat& other : seats()) other.bell.ring();
}

void World::run(const std::function<bool()>& done, const Owner& owner, Supervisor& supervisor) {
  Visit visit(*this, owner, supervisor);
  bool moved = false;
  for (;;) {
    visit.await([this] { return has_turn(); });
    if (done()) return;
    if (!free() && (stage_->dealing || (std::exchange(moved, false) && draw(stickiness_) == 0))) {
      pass_turn();
    } else if (Member* member = choose_actor()) {
      moved = step(*member);
    } else if (free()) {
      visit.sleep([] { return false; }, kFreePollNs);
      stir();
    } else {
      report_idle();
      pass_turn();
    }
  }
}

bool World::gather(uint64_t group, uint32_t size, const Owner& owner, Supervisor& supervisor) {
  Visit visit(*this, owner, supervisor);
  if (visits_ > 1) return false;
  visit.await([this] { return has_turn(); });
  if (free()) return true;
  seat().group = group;
  seat().group_size = size;
  seat().parked_ns = now_ns();
  seat().presence = Presence::kParked;
  const auto let_go = [this] { return seat().presence == Presence::kOutside; };
  while (!let_go() && !free()) {
    pass_turn();
    visit.await([&] { return let_go() || has_turn(); });
  }
  return true;
}

World::Member* World::choose_actor() {
  const auto runnable = [now = epoch()](const Member& member) {
    return !member.stepping && !member.done && member.blocked_at != now;
  };
  if (latest_ != nullptr && runnable(*latest_) && draw(stickiness_) != 0) return latest_;
  if (listed_at_ != epoch()) {
    listed_at_ = epoch();
    untried_.clear();
    for (Member& member : members_) untried_.push_back(&member);
  }
  while (!untried_.empty()) {
    std::swap(untried_[draw(untried_.size())], untried_.back());
    latest_ = untried_.back();
    untried_.pop_back();
    if (runnable(*latest_)) return latest_;
  }
  return nullptr;
}

// Returns whether anything changed.
bool World::step(Member& member) {
  constexpr uint64_t kPrime = 0x100000001b3;
  trace_ = (trace_ * kPrime) + static_cast<uint64_t>(stage_->clock_ns += kStepNs);
  const uint64_t before = epoch();
  kernels::Step result = kernels::Step::kDone;
  member.stepping = true;
  try {
    result = member.actor->step();
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    member.owner->fail(
        {failure.status(), fmt::format("{} (TILEWIRE_SIM_SEED={})", failure.what(), seed())});
  }
  member.stepping = false;
  member.done = result == kernels::Step::kDone;
  member.blocked_at = before;
  if (result != kernels::Step::kBlocked) stir();
  return epoch() != before;
}

void World::report_idle() {
  Seat& own = seat();
  own.idle_at = epoch();
  own.alarm_ns = kNever;
  own.watches_host = false;
  std::map<std::string, std::vector<std::optional<uint32_t>>> waits;
  for (const Member& member : members_) {
    if (member.stepping || member.done) continue;
    own.alarm_ns = std::min(own.alarm_ns, member.actor->alarm_ns());
    own.watches_host |= member.actor->watches_host();
    if (std::string wait = member.actor->wait(); !wait.empty()) {
      waits[std::move(wait)].push_back(member.actor->core_index());
    }
  }
  std::string text;
  for (const auto& [wait, cores] : waits) {
    text += fmt::format("\n  rank {}", rank());
    if (const auto first = cores.front()) text += fmt::format(", core {}", *first);
    if (cores.size() > 1) text += fmt::format(" (and {} more)", cores.size() - 1);
    text += fmt::format(" waits {}", wait);
  }
  own.waits = abridged(text, Seat::kWaitsBytes);
}

void World::pass_turn() {
  const auto runnable = [this](const Seat& other) {
    return other.presence == Presence::kInside && other.idle_at != epoch();
  };
  stage_->dealing = false;
  const bool still = std::ranges::none_of(seats(), runnable);
  if (let_parked_go(still) || (still && !skip_to_alarm())) return;
  std::vector<uint32_t> ranks;
  for (uint32_t other = 0; other < options_.size; ++other) {
    if (runnable(seats()[other])) ranks.push_back(other);
  }
  if (ranks.empty()) return;  // They have begun to run free, and left.
  const uint32_t next = ranks[draw(ranks.size())];
  stage_->turn = next + 1;
  Bell::fence();
  seats()[next].bell.ring();
}

bool World::let_parked_go(bool still) {
  std::map<uint64_t, std::vector<Seat*>> groups;
  for (Seat& other : seats()) {
    if (other.presence == Presence::kParked) groups[other.group].push_back(&other);
  }
  std::vector<Seat*> parked;
  for (const auto& [group, members] : groups) {
    const Seat& first = *members.front();
    // The others may never come, if they are in tasks.
    if (members.size() == first.group_size || still ||
        now_ns() - first.parked_ns > kLongestParkNs) {
      parked.insert(parked.end(), members.begin(), members.end());
    }
  }
  if (parked.empty()) return false;
  // All are counted out before any is let go, or the first one back would start the turns.
  stage_->turn = 0;
  stage_->present -= static_cast<uint32_t>(parked.size());
  for (Seat* other : parked) other->presence = Presence::kOutside;
  Bell::fence();
  for (Seat* other : parked) other->bell.ring();
  return true;
}

// Nothing can move. Returns whether the turns go on.
bool World::skip_to_alarm() {
  int64_t alarm_ns = kNever;
  bool watches_host = false;
  std::string waits;
  for (const Seat& other : seats()) {
    if (other.presence != Presence::kInside) continue;
    alarm_ns = std::min(alarm_ns, other.alarm_ns);
    watches_host |= other.watches_host;
    waits += other.waits.view();
  }
  if (watches_host || alarm_ns == kNever) {
    run_free("a wait depends on another thread");
    return false;
  }
  // By growing jumps: a kernel may be watching the clock, or poll only some things in each step.
  constexpr int64_t kGrowth = 32;
  const int64_t now = now_ns();
  const bool again = stage_->still_epoch == epoch();
  if (!again) stage_->still_since_ns = now;
  const int64_t jump = std::max(kMomentNs, (now - stage_->still_since_ns) / kGrowth);
  stage_->clock_ns = std::clamp(alarm_ns, now, now + jump);
  if (again) {
    stage_->deadlock = abridged(waits, Stage::kDeadlockBytes);
    stage_->deadlock_ns = stage_->clock_ns;
  }
  stir();
  stage_->still_epoch = epoch();
  return true;
}

}  // namespace tilewire::sim
