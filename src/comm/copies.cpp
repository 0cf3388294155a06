#include "comm/copies.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "comm/self_test.hpp"
#include "comm/wait.hpp"
#include "comm/window.hpp"
#include "tilewire/host/coherent.hpp"

namespace tilewire {
namespace {

// The self-test's deadline is the communicator's within these bounds: a short timeout must not
// cost it a sound engine, nor a long one delay the fall-back.
constexpr int64_t kLeastTestNs = 500 * kNsPerMs;
constexpr int64_t kLongestTestNs = 5000 * kNsPerMs;

// A copy needs no peer, and a dead one's memory stays mapped.
bool dooms_copies(int /*peer*/, Health::Exit exit) { return exit == Health::Exit::kGaveUp; }

// Pairs with the engine's write of the record, as in kernels::finished.
bool has_reached(const uint64_t* record, uint64_t value) {
  return host::CoherentOps::reached(record, value);
}

uint32_t this_threads_lane() {
  static std::atomic<uint32_t> threads{0};
  // Relaxed: it only deals out the lanes.
  thread_local const uint32_t lane =
      threads.fetch_add(1, std::memory_order_relaxed) % CopyEngine::kHostChannels;
  return lane;
}

// How long a waiter that makes the copies itself stays at it in one step. Between steps it yields
// its core and runs the interrupt callback, either of which can take longer than many turns.
class Stint {
 public:
  explicit Stint(int64_t timeout_ns) : length_ns_(std::min(timeout_ns / 8, kLongestSleepNs)) {}

  // Takes a turn at the engine's work. False if there is none for it, or the stint is over.
  template <class Core>
  bool goes_on(Core& core, void* doorbell) {
    if (length_ns_ == 0 || !core.assist(doorbell)) return false;
    const int64_t now = core.now_ns();
    end_ns_ = std::min(end_ns_, now + length_ns_);
    return now < end_ns_;
  }

 private:
  int64_t length_ns_;
  int64_t end_ns_ = INT64_MAX;
};

struct AwaitCopy {
  template <class Core>
  kernels::Step step(Core& core) const {
    for (Stint stint(timeout_ns); !event.done(core);) {
      if (!stint.goes_on(core, event.doorbell())) return kernels::Step::kBlocked;
    }
    return kernels::Step::kDone;
  }

  const kernels::CopyEvent& event;
  int64_t timeout_ns;
};

}  // namespace

bool Event::recorded() const {
  return copy_.record() == nullptr || has_reached(copy_.record(), copy_.value());
}

bool Event::await(Communicator& comm, int64_t timeout_ns) const {
  AwaitCopy kernel{copy_, timeout_ns};
  try {
    return Wait(comm, dooms_copies).run(kernel, timeout_ns);
  } catch (const Failure&) {
    comm.copies().close_if_broken();
    throw;
  }
}

// Null if no copy is left to wait for.
std::shared_ptr<Communicator> Event::pending_comm() const {
  if (recorded()) return nullptr;
  std::shared_ptr<Communicator> comm = comm_.lock();
  // Closing finishes every copy that it can.
  if (!comm && !recorded()) reject("the copy's communicator is closed, and its engine has failed");
  return comm;
}

void Event::wait(int64_t timeout_ns) const {
  if (const std::shared_ptr<Communicator> comm = pending_comm()) {
    if (timeout_ns == 0) timeout_ns = comm->heritage().patience.timeout_ns;
    if (!await(*comm, timeout_ns)) {
      fail(TW_TIMEOUT, "rank {} timed out ({:g} s): the copy is still in flight", comm->rank(),
           Patience{timeout_ns}.seconds());
    }
  }
  unpin();
}

bool Event::test() const {
  if (const auto comm = pending_comm(); comm && !await(*comm, 0)) return false;
  unpin();
  return true;
}

void Event::retire() { std::exchange(*this, {}).unpin(); }

void Event::unpin() const {
  if (!has_windows_) return;
  if (const auto owner = comm()) owner->copies().lanes_[lane_].sweep();
}

// Guards the engine's life. On sim it is the World's Lock: a task's step holds that when it calls
// in, and the self-test gives it up to wait, so a second lock would be taken in both orders.
class Copies::Lock {
 public:
  explicit Lock(Copies& copies) {
    if (sim::Device* sim = copies.comm_.sim()) {
      world_.emplace(sim->world());
    } else {
      own_ = std::unique_lock(copies.mutex_);
    }
  }

 private:
  std::optional<sim::World::Lock> world_;
  std::unique_lock<std::recursive_mutex> own_;
};

// An engine, and the memory of its self-test.
struct Copies::Started {
  std::unique_ptr<CopyEngine> engine;
  std::optional<SelfTest> test;
};

// Holds the lane for one step at a time, so that a full ring keeps no thread from its deadline.
struct Copies::Submission {
  template <class Core>
  kernels::Step step(Core& core) {
    const std::scoped_lock lock(lane.mutex);
    // The mutex orders the tail.
    if (const kernels::RingView* ring = lane.abandoned;
        ring != nullptr &&
        !kernels::finished(core, ring->record, ring->doorbell, core.acquire(ring->tail), TW_HERE)) {
      return kernels::Step::kBlocked;
    }
    if (!windows.empty()) lane.pins.reserve(lane.pins.size() + windows.size());
    Stint stint(timeout_ns);
    bool whole = false;
    do {
      whole = lane.channel.submit(core, copies.data(), copies.size(), event.copy_);
    } while (!whole && stint.goes_on(core, lane.channel.view()->ring.doorbell));
    if (!lane.engine) return kernels::Step::kDone;
    for (const auto& window : windows) lane.pin(window);
    event.has_windows_ = !lane.pins.empty();
    if (whole) {
      event.engine_ = lane.engine;
      return kernels::Step::kDone;
    }
    // The deadline is for each wait, not for the whole of a long batch.
    const uint64_t before = std::exchange(tail, lane.tail());
    return tail == before ? kernels::Step::kBlocked : kernels::Step::kAdvanced;
  }

  Lane& lane;
  std::span<const kernels::Copy> copies;
  std::span<const std::shared_ptr<Window>> windows;
  Event& event;
  int64_t timeout_ns;
  uint64_t tail = 0;
};

// The mutex orders it.
uint64_t Copies::Lane::tail() const {
  return host::CoherentOps::acquire(channel.view()->ring.tail);
}

void Copies::Lane::pin(const std::shared_ptr<Window>& window) {
  const auto found = std::ranges::find(pins, window, &Pin::window);
  Pin& pin = found != pins.end() ? *found : pins.emplace_back(window);
  pin.record = channel.view()->ring.record;
  pin.until = tail();
}

void Copies::Lane::sweep() {
  const std::scoped_lock lock(mutex);
  std::erase_if(pins, [](const Pin& pin) { return has_reached(pin.record, pin.until); });
}

void Copies::choose(Factory factory) {
  const Lock lock(*this);
  factory_ = std::move(factory);
}

Copies::Status Copies::start() {
  const Lock lock(*this);
  if (std::exchange(tried_, true)) return status_;
  status_.reason = "the engine is still starting";
  starting_ = true;
  try {
    try_engine();
    starting_ = false;
  } catch (const std::exception&) {
    starting_ = false;
    fall_back(Failure::current().what());
    if (comm_.health().broken()) throw;  // By an interrupt, say: that is not the engine's fault.
  }
  settled_.store(true, std::memory_order_relaxed);  // See submit.
  return status_;
}

void Copies::try_engine() {
  const Settings& settings = comm_.heritage().settings;
  if (!settings.copy_engine) fail(TW_UNSUPPORTED, "TILEWIRE_COPY_ENGINE is off");
  const auto started = started_ = std::make_shared<Started>(factory_());
  CopyEngine& engine = *started->engine;
  const tw_copy_view view = engine.start(settings.counter_start);
  if (view.count != CopyEngine::kChannels) {
    fail(TW_DEVICE_FAULT, "the engine has {} channels, not {}", view.count, CopyEngine::kChannels);
  }

  SelfTest& test = started->test.emplace(view);
  const int64_t timeout_ns =
      std::clamp(comm_.heritage().patience.timeout_ns, kLeastTestNs, kLongestTestNs);
  if (!Wait(comm_, dooms_copies).run(test, timeout_ns)) {
    fail(TW_TIMEOUT, "the engine failed its self-test: channel {} gave no answer in {:g} s",
         test.unanswered(), Patience{timeout_ns}.seconds());
  }
  if (const auto channel = test.miscopied()) {
    fail(TW_DEVICE_FAULT, "the engine failed its self-test: channel {} copied wrongly", *channel);
  }
  if (closing_) return;  // It was closed while the test waited.

  for (uint32_t i = 0; i < lanes_.size(); ++i) {
    const std::scoped_lock lock(lanes_[i].mutex);
    lanes_[i].channel = {view, CopyEngine::kKernelChannels + i};
    lanes_[i].engine = {started, &engine};
  }
  status_ = {engine.name(), "", {view.channels, CopyEngine::kKernelChannels}};
}

void Copies::fall_back(std::string reason) {
  try {
    release();
  } catch (const std::exception& error) {
    reason += fmt::format("; and its clean-up failed: {}", error.what());
  }
  Log(comm_.heritage().settings.log, comm_.rank())(LogLevel::kInfo, "copies are plain: {}", reason);
  status_ = {.reason = std::move(reason)};
}

void Copies::release() {
  if (!started_) return;
  // A plain copy must not overtake those in the rings, so the lanes stay shut until those end.
  std::array<std::unique_lock<std::mutex>, CopyEngine::kHostChannels> locks;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    locks[i] = std::unique_lock(lanes_[i].mutex);
    if (lanes_[i].engine) lanes_[i].abandoned = &lanes_[i].channel.view()->ring;
    lanes_[i].channel = {};
    lanes_[i].engine.reset();
  }
  started_->engine->stop();
  for (Lane& lane : lanes_) {
    lane.abandoned = nullptr;
    lane.pins.clear();
  }
  stopped_ = std::move(started_);
}

void Copies::stop() {
  const Lock lock(*this);
  if (starting_ && !closing_) return;  // The engine has none but its self-test's copies yet.
  try {
    release();
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    status_ = {.reason = fmt::format("the engine's clean-up failed: {}", failure.what())};
    throw Failure(failure.status(), status_.reason);
  }
  status_ = {.reason = "the engine was stopped"};
  tried_ = closing_;
  settled_.store(closing_, std::memory_order_relaxed);  // See submit.
}

void Copies::close() {
  const Lock lock(*this);
  closing_ = true;
  stop();
}

bool Copies::try_close() noexcept {
  try {
    close();
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

void Copies::close_if_broken() noexcept {
  if (comm_.health().broken()) try_close();
}

Event Copies::submit(const std::shared_ptr<Communicator>& owner,
                     std::span<const kernels::Copy> copies,
                     std::span<const std::shared_ptr<Window>> windows) {
  comm_.health().check(dooms_copies);
  // Relaxed: a hint. The lane's mutex guards its channel, and one with none makes plain copies.
  if (!settled_.load(std::memory_order_relaxed)) start();

  Event event;
  event.lane_ = this_threads_lane();
  const Patience& patience = comm_.heritage().patience;
  Submission kernel{lanes_[event.lane_], copies, windows, event, patience.timeout_ns};
  if (!Wait(comm_, dooms_copies).run(kernel, patience.timeout_ns)) {
    throw comm_.health().fail(
        {TW_TIMEOUT, fmt::format("rank {} timed out ({:g} s): the copy engine's ring did not drain",
                                 comm_.rank(), patience.seconds())});
  }
  event.comm_ = owner;
  if (event.has_windows_) kernel.lane.sweep();
  return event;
}

void Copies::sweep() {
  for (Lane& lane : lanes_) lane.sweep();
}

}  // namespace tilewire
