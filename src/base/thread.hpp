#pragma once

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "base/error.hpp"

namespace tilewire {

// While this lives, threads that the caller starts take no signals.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Starts a thread that takes no signals, so that they all reach the program's own threads.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  const BlockedSignals blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    fail(TW_SYSTEM_ERROR, "cannot start a thread: {}", error.what());
  }
}

}  // namespace tilewire
