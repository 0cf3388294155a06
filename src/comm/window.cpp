#include "comm/window.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/gpu_wait.hpp"
#include "comm/traffic.hpp"
#include "comm/wait.hpp"
#include "devices/cpu/core.hpp"

namespace tilewire {
namespace {

constexpr int kMaxSignals = 1024;

// A peer that closed has left its part in place, so that alone fails nothing.
Health::Matters dooms_transfer(int peer) {
  return [peer](int other, Health::Exit exit) {
    return exit == Health::Exit::kGaveUp || (other == peer && exit == Health::Exit::kDied);
  };
}

bool is_empty(const void* local, size_t bytes) {
  if (bytes != 0 && local == nullptr) reject("the local address is NULL");
  return bytes == 0;
}

// Between the caller's memory at `local` and a window. A rank may copy within its own part.
void transfer(Communicator& comm, const void* local, void* target, const void* source,
              size_t bytes) {
  if (is_empty(local, bytes)) return;
  Gpu* gpu = comm.gpu();
  if (gpu == nullptr) {
    std::memmove(target, source, bytes);
    return;
  }
  const auto begin = reinterpret_cast<uintptr_t>(local);
  gpu->check_holds("the local address", begin, begin + bytes);
  const auto to = reinterpret_cast<uintptr_t>(target);
  const auto from = reinterpret_cast<uintptr_t>(source);
  if (to < from + bytes && from < to + bytes) reject("the source and the target overlap");
  gpu->copy(target, source, bytes);
}

// The host's view of a rank's counters, wherever they are.
struct Counters {
  // Acquire: pairs with the release in Window::raise, or in a kernel's signal.
  [[nodiscard]] uint64_t acquire(const uint64_t* word, kernels::Place /*place*/ = {}) const {
    if (gpu == nullptr) return cpu::Core::acquire(word);
    uint64_t value = 0;
    gpu->download(&value, word, sizeof(value));
    return value;
  }

  Gpu* gpu;
};

}  // namespace

Window::Window(const std::shared_ptr<Communicator>& comm, Collective& call, size_t bytes,
               int signals)
    : comm_(comm), bytes_(bytes), start_(comm->heritage().settings.counter_start) {
  const Signature signature = call.prepare([&] {
    if (signals < 1 || signals > kMaxSignals) {
      reject("signals is {}, but must be 1 to {}", signals, kMaxSignals);
    }
    layout_ = {comm->link().size(), static_cast<uint32_t>(signals) + 1};
    if (Gpu* gpu = comm->gpu())
      table_ = gpu->upload(std::vector<std::byte>(comm->size() * sizeof(uint64_t)));
    block_ = comm->take(bytes > SIZE_MAX / 2 ? bytes : layout_.data() + bytes);
    clear(*comm);
    return Signature(fmt::format("window(bytes={}, signals={})", bytes, signals));
  });
  offsets_ = call.all_gather(signature, uint64_t{block_.offset()});
  if (Gpu* gpu = comm->gpu()) {
    call.or_break(
        [&] { gpu->copy(table_.data(), offsets_.data(), offsets_.size() * sizeof(uint64_t)); });
  }
  if (sim::Device* sim = comm->sim()) {
    const sim::World::Lock lock(sim->world());
    simulated_parts_ = std::make_shared<std::vector<sim::Bytes>>();
    for (uint32_t peer = 0; peer < layout_.ranks; ++peer) {
      simulated_parts_->emplace_back(comm->link().direct(peer, offsets_[peer] + layout_.data()),
                                     bytes);
    }
    sim->memory().note_window(simulated_parts_);
  }
}

Window::~Window() {
  const std::shared_ptr<Communicator> comm = comm_.lock();
  if (!comm) {
    if (layout_.ranks > 1) block_.abandon();
    return;
  }
  const auto said_farewell = [counters = Counters{comm->gpu()}, part = block_.data(),
                              layout = layout_, signal = farewell(), start = start_](int peer) {
    try {  // The peer's last put has then landed.
      return counters.acquire(kernels::at<uint64_t>(part, layout.received(peer, signal))) != start;
    } catch (const Failure&) {
      return false;
    }
  };
  try {
    // A graph would say farewell at every replay.
    if (comm->gpu() != nullptr && comm->gpu()->capturing()) {
      block_.abandon();
      return;
    }
    for (uint32_t peer = 0; peer < layout_.ranks; ++peer) raise(*comm, peer, farewell());
    comm->retire(block_, said_farewell);
  } catch (const std::exception&) {
    block_.abandon();
  }
}

void Window::clear(Communicator& comm) {
  const size_t counters = layout_.data() / sizeof(uint64_t);
  if (Gpu* gpu = comm.gpu()) {
    gpu->copy(block_.data(), std::vector(counters, start_).data(), layout_.data());
    gpu->clear(data(), bytes_);
  } else {
    std::fill_n(kernels::at<uint64_t>(block_.data(), 0), counters, start_);
    std::memset(data(), 0, bytes_);
  }
}

std::shared_ptr<Communicator> Window::open_comm() const {
  std::shared_ptr<Communicator> comm = comm_.lock();
  if (!comm) reject("the window's communicator is closed");
  return comm;
}

void Window::check_peer(int peer) const {
  if (peer < 0 || std::cmp_greater_equal(peer, layout_.ranks)) {
    reject("peer is {}, but the ranks run from 0 to {}", peer, layout_.ranks - 1);
  }
}

void Window::check_signal(int signal) const {
  if (signal < 0 || std::cmp_greater_equal(signal, farewell())) {
    reject("signal is {}, but the window's signals run from 0 to {}", signal, farewell() - 1);
  }
}

std::shared_ptr<Communicator> Window::reach(int peer) const {
  check_peer(peer);
  std::shared_ptr<Communicator> comm = open_comm();
  comm->health().check(dooms_transfer(peer));
  return comm;
}

// In the peer's arena.
size_t Window::place(int peer, size_t offset, size_t bytes) const {
  if (offset > bytes_ || bytes > bytes_ - offset) {
    reject("{} bytes at offset {} do not fit in a window of {} bytes", bytes, offset, bytes_);
  }
  return offsets_[peer] + layout_.data() + offset;
}

char* Window::locate(Communicator& comm, int peer, size_t offset, size_t bytes) const {
  const kernels::DirectLink& link = comm.gpu() != nullptr ? comm.gpu()->link() : comm.link();
  return link.direct(peer, place(peer, offset, bytes));
}

char* Window::address(const Communicator& user, int peer, size_t offset, size_t bytes) const {
  const auto comm = reach(peer);
  if (comm.get() != &user) reject("the window belongs to another communicator");
  return locate(*comm, peer, offset, bytes);
}

void Window::put(int peer, size_t offset, const void* source, size_t bytes) {
  const auto comm = reach(peer);
  if (comm->link().maps(peer)) {
    transfer(*comm, source, locate(*comm, peer, offset, bytes), source, bytes);
  } else if (const size_t where = place(peer, offset, bytes); !is_empty(source, bytes)) {
    Wait wait(*comm, dooms_transfer(peer));
    Traffic(*comm, wait).put(peer, where, source, bytes);
  }
}

void Window::get(int peer, size_t offset, void* target, size_t bytes) {
  const auto comm = reach(peer);
  if (comm->link().maps(peer)) {
    transfer(*comm, target, target, locate(*comm, peer, offset, bytes), bytes);
  } else if (const size_t where = place(peer, offset, bytes); !is_empty(target, bytes)) {
    // No answer comes from a peer that has closed.
    Wait wait(*comm, [peer](int other, Health::Exit exit) {
      return exit == Health::Exit::kGaveUp || other == peer;
    });
    Traffic(*comm, wait).get(peer, where, target, bytes);
  }
}

void Window::signal(int peer, int signal) {
  check_signal(signal);
  raise(*reach(peer), peer, signal);
}

void Window::put_signal(int peer, size_t offset, const void* source, size_t bytes, int signal) {
  check_signal(signal);
  put(peer, offset, source, bytes);
  raise(*open_comm(), peer, signal);
}

void Window::raise(Communicator& comm, uint32_t peer, uint32_t signal) {
  if (Gpu* gpu = comm.gpu()) {
    gpu->signal(view(), peer, signal);
    return;
  }
  cpu::Launch launch;
  cpu::Core core(launch, 0, nullptr);
  const std::scoped_lock lock(sent_mutex_);
  kernels::Window(comm.link(), view()).signal(core, peer, signal);
}

kernels::Window<Link> Window::for_signal(const Communicator& user, int peer, int signal) const {
  check_peer(peer);
  check_signal(signal);
  if (open_comm().get() != &user) reject("the window belongs to another communicator");
  user.require_host("deferral on a signal");
  return {user.link(), view()};
}

uint64_t Window::wait(int peer, int signal, uint64_t count, int64_t timeout_ns) {
  const bool any = peer == kAnyPeer;
  if (!any) check_peer(peer);
  check_signal(signal);
  const std::shared_ptr<Communicator> comm = open_comm();
  if (comm->health().broken()) comm->check();
  if (timeout_ns == 0) timeout_ns = comm->heritage().patience.timeout_ns;

  Wait wait(*comm, [&self = *comm, peer](int other, Health::Exit exit) {
    if (exit == Health::Exit::kGaveUp || other == peer) return true;
    if (peer != kAnyPeer) return false;
    return exit == Health::Exit::kDied || self.health().alone();
  });
  const auto first = static_cast<uint32_t>(any ? 0 : peer);
  Counters counters{comm->gpu()};
  const Link link(counters.gpu != nullptr ? counters.gpu->link() : comm->link());
  kernels::AwaitSignals kernel(kernels::Window(link, {offsets_.data(), start_, layout_.signals}),
                               {first, any ? layout_.ranks : first + 1}, signal, count);
  const auto arrived = [&] { return kernel.step(counters) == kernels::Step::kDone; };
  if (!(counters.gpu != nullptr ? poll_gpu(*comm, wait, timeout_ns, arrived)
                                : wait.run(kernel, timeout_ns))) {
    fail(TW_TIMEOUT, "rank {} timed out ({:g} s): signal {} from {} has reached {} of {}{}",
         comm->rank(), Patience{timeout_ns}.seconds(), signal,
         any ? "all ranks" : name_ranks({peer}), kernel.seen(), count, wait.diagnosis());
  }
  return kernel.seen();
}

}  // namespace tilewire
