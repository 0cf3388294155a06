#include "comm/exit.hpp"

#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "base/fork.hpp"
#include "comm/communicator.hpp"

namespace tilewire {
namespace {

struct Entry {
  std::weak_ptr<Communicator> comm;
  uint32_t fork_depth;
};

// Under process_mutex(). Never destroyed: other threads may call in while the process exits.
std::vector<Entry>& entries() {
  static auto* const list = new std::vector<Entry>;
  return *list;
}

void settle() {
  works_in_background = true;  // The interrupt callback's interpreter may be gone.
  std::unique_lock lock(process_mutex());
  const std::vector<Entry> open = std::exchange(entries(), {});
  const uint32_t depth = fork_depth();
  lock.unlock();
  for (const Entry& entry : open) {
    if (entry.fork_depth != depth) continue;
    if (const auto comm = entry.comm.lock()) {
      comm->deliver();
      comm->health().leave(Health::Exit::kDied);
    }
  }
}

}  // namespace

void settle_at_exit(const std::shared_ptr<Communicator>& comm) {
  static const bool kRegistered = std::atexit(settle) == 0;
  if (!kRegistered) throw std::bad_alloc();
  const std::scoped_lock lock(process_mutex());
  std::erase_if(entries(), [](const Entry& entry) { return entry.comm.expired(); });
  entries().emplace_back(comm, fork_depth());
}

}  // namespace tilewire
