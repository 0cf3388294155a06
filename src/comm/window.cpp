#include "comm/window.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/wait.hpp"
#include "devices/cpu/core.hpp"

namespace tilewire {
namespace {

constexpr int kMaxSignals = 1024;

void check_local(const void* address, size_t bytes) {
  if (address == nullptr && bytes != 0) reject("the local address is NULL");
}

}  // namespace

Window::Window(const std::shared_ptr<Communicator>& comm, Collective& call, size_t bytes,
               int signals)
    : comm_(comm), bytes_(bytes), start_(comm->heritage().settings.counter_start) {
  const Signature signature = call.prepare([&] {
    if (signals < 1 || signals > kMaxSignals) {
      reject("signals is {}, but must be 1 to {}", signals, kMaxSignals);
    }
    layout_ = {comm->link().size(), static_cast<uint32_t>(signals) + 1};
    block_ = comm->arena().allocate(bytes > SIZE_MAX / 2 ? bytes : layout_.data() + bytes);
    std::fill_n(kernels::at<uint64_t>(block_.data(), 0), layout_.data() / sizeof(uint64_t), start_);
    std::memset(data(), 0, bytes);
    return Signature(fmt::format("window(bytes={}, signals={})", bytes, signals));
  });
  offsets_ = call.all_gather(signature, uint64_t{block_.offset()});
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
  for (uint32_t peer = 0; peer < layout_.ranks; ++peer) raise(*comm, peer, farewell());
  const auto said_farewell = [counters = block_.data(), layout = layout_, signal = farewell(),
                              start = start_](int peer) {
    // Pairs with the release in raise: the peer's last put has landed.
    return cpu::Core::acquire(kernels::at<uint64_t>(counters, layout.received(peer, signal))) !=
           start;
  };
  try {
    comm->retire(block_, said_farewell);
  } catch (const std::bad_alloc&) {
    block_.abandon();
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

// A peer that closed has left its part in place, so that alone fails nothing.
std::shared_ptr<Communicator> Window::reach(int peer) const {
  check_peer(peer);
  std::shared_ptr<Communicator> comm = open_comm();
  comm->health().check([peer](int other, Health::Exit exit) {
    return exit == Health::Exit::kGaveUp || (other == peer && exit == Health::Exit::kDied);
  });
  return comm;
}

char* Window::locate(Communicator& comm, int peer, size_t offset, size_t bytes) const {
  if (offset > bytes_ || bytes > bytes_ - offset) {
    reject("{} bytes at offset {} do not fit in a window of {} bytes", bytes, offset, bytes_);
  }
  return comm.link().direct(peer, offsets_[peer] + layout_.data() + offset);
}

char* Window::address(const Communicator& user, int peer, size_t offset, size_t bytes) const {
  const auto comm = reach(peer);
  if (comm.get() != &user) reject("the window belongs to another communicator");
  return locate(*comm, peer, offset, bytes);
}

void Window::put(int peer, size_t offset, const void* source, size_t bytes) {
  const auto comm = reach(peer);
  char* target = locate(*comm, peer, offset, bytes);
  check_local(source, bytes);
  if (bytes != 0) std::memmove(target, source, bytes);  // A rank may put within its own part.
}

void Window::get(int peer, size_t offset, void* target, size_t bytes) {
  const auto comm = reach(peer);
  const char* source = locate(*comm, peer, offset, bytes);
  check_local(target, bytes);
  if (bytes != 0) std::memmove(target, source, bytes);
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
  cpu::Launch launch;
  cpu::Core core(launch, 0, nullptr);
  const std::scoped_lock lock(sent_mutex_);
  kernels::Window(comm.link(), view()).signal(core, peer, signal);
}

kernels::Window<shm::Link> Window::for_signal(const Communicator& user, int peer,
                                              int signal) const {
  check_peer(peer);
  check_signal(signal);
  if (open_comm().get() != &user) reject("the window belongs to another communicator");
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
  kernels::AwaitSignals kernel(kernels::Window(comm->link(), view()),
                               {first, any ? layout_.ranks : first + 1}, signal, count);
  if (!wait.run(kernel, timeout_ns)) {
    fail(TW_TIMEOUT, "rank {} timed out ({:g} s): signal {} from {} has reached {} of {}{}",
         comm->rank(), Patience{timeout_ns}.seconds(), signal,
         any ? "all ranks" : name_ranks({peer}), kernel.seen(), count, wait.diagnosis());
  }
  return kernel.seen();
}

}  // namespace tilewire
