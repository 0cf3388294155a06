// A CUDA graph of one rank's calls. All ranks of the job capture and replay together.
#pragma once

#include <functional>

#include "cuda/exchange.hpp"

namespace tilewire::test {

class Graph {
 public:
  Graph(const Gpu& gpu, const std::function<void()>& calls);
  // Of a whole round, from inputs that are written before each replay.
  Graph(const Gpu& gpu, GpuExchange& exchange);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(executable_); }

  // Only enqueues.
  void replay() const;

 private:
  const Gpu& gpu_;
  cudaGraphExec_t executable_ = nullptr;
};

// Replays the graph of `exchange` on the data of `round`, and checks the results.
void expect_replay_correct(const Gpu& gpu, const Graph& graph, GpuExchange& exchange,
                           const Round& round);

}  // namespace tilewire::test
