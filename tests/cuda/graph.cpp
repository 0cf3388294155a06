#include "cuda/graph.hpp"

namespace tilewire::test {

Graph::Graph(const Gpu& gpu, const std::function<void()>& calls) : gpu_(gpu) {
  // A thread that waits for the whole GPU would spoil another's capture.
  gpu.wait();
  gpu.meet();
  must(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeThreadLocal),
       "cudaStreamBeginCapture");
  calls();
  cudaGraph_t graph = nullptr;
  must(cudaStreamEndCapture(gpu.stream(), &graph), "cudaStreamEndCapture");
  gpu.meet();

  must(cudaGraphInstantiateWithFlags(&executable_, graph, 0), "cudaGraphInstantiateWithFlags");
  must(cudaGraphDestroy(graph), "cudaGraphDestroy");
  // Or the first replay would allocate, while a peer's kernel waits for it.
  must(cudaGraphUpload(executable_, gpu.stream()), "cudaGraphUpload");
  gpu.wait();
}

// Copies lie between the two calls only. Ranks may share a copy engine's queue, where one that
// followed a rank's combine could stand before those that a peer's combine needs.
Graph::Graph(const Gpu& gpu, GpuExchange& exchange)
    : Graph(gpu, [&] {
        exchange.call_dispatch();
        exchange.answer();
        exchange.call_combine();
      }) {}

void Graph::replay() const {
  // The library is not called, so it cannot keep a thread from blocking a peer that has to launch.
  gpu_.meet();
  must(cudaGraphLaunch(executable_, gpu_.stream()), "cudaGraphLaunch");
  gpu_.meet();
}

void expect_replay_correct(const Gpu& gpu, const Graph& graph, GpuExchange& exchange,
                           const Round& round) {
  exchange.load(round);
  exchange.write_inputs();
  graph.replay();
  gpu.comm.synchronize();
  exchange.check_rows();
  exchange.check_sums();
}

}  // namespace tilewire::test
