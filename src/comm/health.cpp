#include "comm/health.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/thread.hpp"
#include "bootstrap/invitation.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire {
namespace {

// A state word is 0, kClosed, or the status that broke the communicator and the rank it came from.
constexpr uint64_t kClosed = UINT64_MAX;

// Among the watched descriptors, which otherwise go by rank.
constexpr uint32_t kAlarm = UINT32_MAX;
// A connection fails when its peer departs, so the lifeline gets this long to tell of that.
constexpr int kFaultGraceMs = 2000;

uint64_t state_word(tw_status status, int origin) {
  return (static_cast<uint64_t>(origin) << 32) | static_cast<uint32_t>(status);
}

// A plain copy would share its text through a count in libstdc++, which ThreadSanitizer cannot see.
Failure unshared(const Failure& failure) {
  return {failure.status(), failure.what(), failure.origin()};
}

Failure lost(int rank, const char* how) {
  return {TW_PEER_LOST, fmt::format("rank {} is lost: {}", rank, how), rank};
}

}  // namespace

Health::Health(const Link& link, Lifelines lifelines, Settings settings, uint8_t* flags)
    : link_(link),
      own_lifeline_(std::move(lifelines.own)),
      lifelines_(std::move(lifelines.near)),
      far_(link, std::move(lifelines.far)),
      settings_(std::move(settings)),
      log_(settings_.log, static_cast<int>(link.rank())),
      flags_(flags) {
  if (link.size() == 1) return;
  departed_.reserve(link.size());
  events_ = Fd::open("watch the peers", [] { return epoll_create1(EPOLL_CLOEXEC); });
  for (uint32_t rank = 0; rank < link.size(); ++rank) {
    watch(link.maps(rank) ? lifelines_[rank].get() : far_.fd(rank), rank, EPOLL_CTL_ADD);
  }
  if (link.network() != nullptr) watch(link.network()->alarm(), kAlarm, EPOLL_CTL_ADD);
  watcher_ = start_thread("tilewire-watch", [this] { watch(); });
}

Health::~Health() {
  leave();
  if (watcher_.joinable()) watcher_.join();
}

// For one event.
void Health::watch(int fd, uint32_t name, int operation) const {
  epoll_event event{.events = EPOLLIN | EPOLLONESHOT, .data = {.u32 = name}};
  if (epoll_ctl(events_.get(), operation, fd, &event) != 0) fail_errno("watch the peers");
}

// Ends on the byte in this rank's own lifeline: after that, no news of peers changes anything.
void Health::watch() {
  for (int patience_ms = -1;;) {
    epoll_event event{};
    const int events = epoll_wait(events_.get(), &event, 1, patience_ms);
    if (events < 0 && errno == EINTR) continue;
    const uint32_t name = event.data.u32;
    if (events < 0 || (events != 0 && name == link_.rank())) return;
    try {
      if (events == 0) {
        patience_ms = -1;
        look_for_faults();
      } else if (name == kAlarm) {
        eventfd_t count = 0;
        eventfd_read(link_.network()->alarm(), &count);
        watch(link_.network()->alarm(), kAlarm, EPOLL_CTL_MOD);
        patience_ms = kFaultGraceMs;
      } else if (link_.maps(name) || far_.hear(name)) {
        note_departure(static_cast<int>(name));
      } else {
        watch(far_.fd(name), name, EPOLL_CTL_MOD);
      }
    } catch (const std::exception&) {
      fail(Failure::current());
    }
  }
}

void Health::look_for_faults() {
  const Transport& network = *link_.network();
  for (uint32_t peer = 0; peer < link_.size(); ++peer) {
    if (link_.maps(peer) || network.dropped(peer)) continue;
    if (const std::string fault = network.fault(peer); !fault.empty()) {
      const std::string how =
          fmt::format("its connection with rank {} has failed ({})", link_.rank(), fault);
      fail(lost(static_cast<int>(peer), how.c_str()));
    }
  }
}

void Health::look() {
  for (int peer = 0; std::cmp_less(peer, link_.size()); ++peer) {
    if (std::cmp_not_equal(peer, link_.rank()) && state_of(peer) != 0) note_departure(peer);
  }
}

void Health::note_departure(int peer) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::contains(departed_, peer)) return;
  departed_.push_back(peer);
  flag(peer);
  peers_left_.store(true, std::memory_order_relaxed);  // The fence below orders it.
  Bell::fence();
  link_.bell(link_.rank()).ring();
}

void Health::flag(uint32_t rank) const {
  // Release: pairs with the acquire in cuda::Watch::look.
  if (flags_ != nullptr) __atomic_store_n(&flags_[rank], 1, __ATOMIC_RELEASE);
}

uint64_t Health::state_of(int rank) const {
  // Acquire: pairs with the store in announce, so what the rank had finished is visible too.
  return __atomic_load_n(link_.direct<uint64_t>(rank, kernels::control::kState), __ATOMIC_ACQUIRE);
}

bool Health::alone() const {
  const std::scoped_lock lock(mutex_);
  return departed_.size() + 1 == link_.size();
}

std::optional<Failure> Health::blame(const Matters& matters) const {
  const auto how_lost = [this](int rank) {
    if (state_of(rank) == kClosed) {
      return lost(rank, "it closed the communicator before doing its part");
    }
    return lost(rank, link_.network() == nullptr ? "its process ended"
                                                 : "its process ended, or it cannot be reached");
  };
  std::unique_lock lock(mutex_);
  const std::vector<int> departed = departed_;
  lock.unlock();
  std::optional<Failure> closed;  // The last resort: closing is often only the answer to a failure.
  for (const int peer : departed) {
    const uint64_t state = state_of(peer);
    if (state == kClosed) {
      if (!closed && matters(peer, Exit::kClosed)) closed = how_lost(peer);
    } else if (state == 0) {
      if (matters(peer, Exit::kDied)) return how_lost(peer);
    } else if (matters(peer, Exit::kGaveUp)) {
      const auto origin = static_cast<int>(state >> 32);
      switch (static_cast<tw_status>(state & UINT32_MAX)) {
        case TW_PEER_LOST:
          return how_lost(origin);
        case TW_TIMEOUT:
          return timeout_of(origin);
        case TW_DEVICE_FAULT:
          return Failure(TW_DEVICE_FAULT, fmt::format("rank {} had a device fault", origin),
                         origin);
        case TW_INTERRUPTED:
          return Failure(TW_ABORTED, fmt::format("rank {} was interrupted", origin), origin);
        default:
          return Failure(TW_ABORTED, fmt::format("rank {} aborted", origin), origin);
      }
    }
  }
  return closed;
}

Failure Health::blame_departed(int peer) {
  note_departure(peer);
  return blame([peer](int other, Exit exit) { return other == peer || exit != Exit::kClosed; })
      .value_or(lost(peer, "it has left"));
}

Failure Health::fail(const Failure& cause) {
  const int origin = cause.origin() >= 0 ? cause.origin() : static_cast<int>(link_.rank());
  if (!broken()) log_(LogLevel::kInfo, "the communicator is broken: {}", cause.what());
  announce(cause, state_word(cause.status(), origin));
  return this->cause();
}

Failure Health::fail_for_peer(const Failure& cause) {
  if (!broken()) excuse_to_launcher(settings_);
  return fail(cause);
}

void Health::leave(Exit exit) {
  announce({TW_ABORTED, "the communicator was closed"}, exit == Exit::kClosed ? kClosed : 0);
}

void Health::announce(const Failure& cause, uint64_t state) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  failure_ = unshared(cause);
  // Release: pairs with the acquire in state_of.
  __atomic_store_n(link_.direct<uint64_t>(link_.rank(), kernels::control::kState), state,
                   __ATOMIC_RELEASE);
  // Before any call can see the failure and free what the network is reading or writing.
  far_.bid_farewell(state);
  broken_.store(true, std::memory_order_relaxed);
  flag(link_.rank());
  // Also keeps the state ahead of whatever the caller writes next. Pairs with finish_loads in
  // kernels::held_still.
  Bell::fence();
  link_.bell(link_.rank()).ring();
  // Cannot fail or raise SIGPIPE: the pipe is empty, and this rank holds a read end.
  [[maybe_unused]] const ssize_t written = write(own_lifeline_.get(), "!", 1);
}

Failure Health::cause() const {
  const std::scoped_lock lock(mutex_);
  const Failure& first = *failure_;  // NOLINT(bugprone-unchecked-optional-access): it is broken
  // Only the call that saw an interrupt reports it as one.
  if (first.status() == TW_INTERRUPTED) return {TW_ABORTED, "a wait was interrupted"};
  return unshared(first);
}

void Health::check(const Matters& matters) {
  if (broken()) {
    const Failure first = cause();
    throw Failure(
        first.status(),
        fmt::format("the communicator is broken and can only be closed ({})", first.what()),
        first.origin());
  }
  if (!peers_left()) return;
  if (const auto cause = blame(matters)) throw fail_for_peer(*cause);
}

}  // namespace tilewire
