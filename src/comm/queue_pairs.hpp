// A rank's queue pairs (see tilewire/kernels/queue_pair.hpp), which are made on request.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "tilewire/types.h"

namespace tilewire {

class Communicator;

// It must outlive its communicator's network, which may hold its loans.
class QueuePairs {
 public:
  static constexpr uint32_t kMost = 1024;

  explicit QueuePairs(Communicator& comm);
  QueuePairs(const QueuePairs&) = delete;
  QueuePairs& operator=(const QueuePairs&) = delete;
  ~QueuePairs();

  // The first `count`, from 1 to kMost. Local, and for any thread. Views stay valid.
  tw_queue_view view(uint32_t count);

 private:
  struct State;

  void grow(uint32_t count);

  Communicator& comm_;
  std::mutex mutex_;
  std::unique_ptr<State> state_;
  std::atomic<uint32_t> count_{0};
};

}  // namespace tilewire
