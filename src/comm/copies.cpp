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

struct AwaitCopy {
  template <class Core>
  kernels::Step step(Core& core) const {
    return event.done(core) ? kernels::Step::kDone : kernels::Step::kBlocked;
  }

  const kernels::CopyEvent& event;
};

}  // namespace

bool Event::recorded() const {
  return copy_.record() == nullptr || has_reached(copy_.record(), copy_.value());
}

std::shared_ptr<Communicator> Event::open_comm() const {
  std::shared_ptr<Communicator> comm = comm_.lock();
  // Closing finishes every copy that it can.
  if (!comm && !recorded()) reject("the copy's communicator is closed, and its engine has failed");
  return comm;
}

void Event::wait(int64_t timeout_ns) const {
  if (recorded()) return;
  const std::shared_ptr<Communicator> comm = open_comm();
  if (!comm) return;
  if (timeout_ns == 0) timeout_ns = comm->heritage().patience.timeout_ns;
  AwaitCopy kernel{copy_};
  if (!Wait(*comm, dooms_copies).run(kernel, timeout_ns)) {
    fail(TW_TIMEOUT, "rank {} timed out ({:g} s): the copy is still in flight", comm->rank(),
         Patience{timeout_ns}.seconds());
  }
}

bool Event::test() const {
  if (recorded()) return true;
  const std::shared_ptr<Communicator> comm = open_comm();
  if (!comm) return true;
  AwaitCopy kernel{copy_};
  return Wait(*comm, dooms_copies).run(kernel, 0);
}

void Event::retire() {
  const Event self = std::exchange(*this, {});
  if (!self.has_windows_) return;
  if (const auto comm = self.comm()) comm->copies().lanes_[self.lane_].sweep();
}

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
    const bool whole = lane.channel.submit(core, copies.data(), copies.size(), event.copy_);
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

Copies::~Copies() {
  if (try_close()) return;
  // The engine may still be running, so all that it uses stays for good.
  using Remains = std::pair<std::shared_ptr<Started>, std::vector<Lane::Pin>>;
  for (Lane& lane : lanes_) {
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks)
    static_cast<void>(new (std::nothrow) Remains(started_, std::move(lane.pins)));
  }
}

void Copies::choose(Factory factory) {
  const std::scoped_lock lock(mutex_);
  factory_ = std::move(factory);
}

Copies::Status Copies::start() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(tried_, true)) return status_;
  status_.reason = "the engine is still starting";
  try {
    try_engine();
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    fall_back(failure.what());
    if (comm_.health().broken()) throw;  // By an interrupt, say: that is not the engine's fault.
  }
  settled_.store(tried_, std::memory_order_relaxed);  // See submit.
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
  if (started != started_ || closing_) return;  // The interrupt callback has stopped it.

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
  // A simulated core takes a lane while it holds this.
  std::optional<sim::World::Lock> world;
  if (sim::Device* sim = comm_.sim()) world.emplace(sim->world());
  // A plain copy must not overtake those in the rings, so the lanes stay shut until they have
  // ended.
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
  const std::scoped_lock lock(mutex_);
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
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  stop();
}

bool Copies::try_close() noexcept {
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `started_` tells
  }
  return !started_;
}

Event Copies::submit(const std::shared_ptr<Communicator>& owner,
                     std::span<const kernels::Copy> copies,
                     std::span<const std::shared_ptr<Window>> windows) {
  comm_.health().check(dooms_copies);
  // Relaxed: a hint. The lane's mutex guards its channel, and one with none makes plain copies.
  if (!settled_.load(std::memory_order_relaxed)) start();

  Event event;
  event.lane_ = this_threads_lane();
  Submission kernel{lanes_[event.lane_], copies, windows, event};
  const Patience& patience = comm_.heritage().patience;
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
