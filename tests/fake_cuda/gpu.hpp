// Ranks as threads of a fresh process, on the fake driver's GPUs.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "fake_cuda/driver/control.hpp"
#include "support/job.hpp"

namespace tilewire::test {

// Emulating a block is slow, and the host does the same for any number of them.
inline constexpr fake::Machine kSmall{.sms = 3};

struct Rig {
  std::vector<int> gpus;  // of each rank
  fake::Machine machine{};
  std::chrono::milliseconds timeout = 20s;
  bool join = true;  // False leaves `comm` empty, and the driver untouched.
};

// Two ranks with a GPU each, and two that share one.
inline const std::vector kApart{0, 1};
inline const std::vector kTogether{0, 0};

// Throws unless one of the test's own calls succeeded.
void must(CUresult result);

// For the test's own calls: a context is current, and the fake neither lists nor fails them.
class OwnCalls {
 public:
  explicit OwnCalls(int gpu);
  OwnCalls(const OwnCalls&) = delete;
  OwnCalls& operator=(const OwnCalls&) = delete;
  ~OwnCalls();

 private:
  int gpu_;
  bool watched_;
};

// One rank. What it makes lasts until the job's end, and no context is current between its calls.
class Gpu {
 public:
  Gpu(Rank& member, const Rig& rig);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  // For the job's communicator number `which`, 0 to 2.
  [[nodiscard]] tw_init_options options(int which = 0) const;
  // Joins, with `comm` on a new stream.
  void join(const tw_init_options& chosen);
  void use(CUstream next);
  void meet() const { member_.meet(); }

  CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  void* allocate(size_t bytes);
  // Stands for a kernel of the caller's.
  void enqueue(std::function<void()> work);
  // Holds up the stream until the flag is set.
  std::atomic<bool>& hold();
  void wait() const;

  const int rank;
  const int size;
  const int index;
  Comm comm;
  CUstream stream = nullptr;

 private:
  Rank& member_;
  std::string device_;
  std::chrono::milliseconds timeout_;
  std::vector<std::function<void()>> releases_;
  std::list<std::function<void()>> works_;
  std::list<std::atomic<bool>> flags_;
};

// What `calls` put on the rank's stream.
class Graph {
 public:
  Graph(const Gpu& gpu, const std::function<void()>& calls,
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { destroy(); }  // NOLINT(bugprone-exception-escape): as for Gpu

  void replay() const;
  void destroy();

 private:
  const Gpu& gpu_;
  CUgraphExec executable_ = nullptr;
};

// Empty if all went well. Beside what Job::failures reports: each objection of the driver's, each
// leak, and a thread whose context or capture mode was left changed.
std::string failures_on_gpus(const Rig& rig, const std::function<void(Gpu&)>& body);
void run_on_gpus(const Rig& rig, const std::function<void(Gpu&)>& body);

}  // namespace tilewire::test
