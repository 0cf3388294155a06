// oneTBB's flow graph: a continue_node for each task, or an async_node for one that defers.
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/task_arena.h>

#include <optional>
#include <vector>

#include "peers.hpp"

namespace tilewire::bench {
namespace {

namespace flow = tbb::flow;
using Message = flow::continue_msg;

template <class Node, class AsyncNode>
class FlowGraph final : public Contender {
 public:
  FlowGraph(int threads, bool kept) : arena_(threads), kept_(kept) {}

  void enter(Workload& workload) override {
    meetings_.resize(workload);
    nodes_.reserve(workload.tasks());
    async_nodes_.reserve(workload.deferring());
    if (kept_) arena_.execute([&] { make(workload); });
  }

  void run(Workload& workload) override {
    arena_.execute([&] {
      if (!kept_) make(workload);
      for (flow::receiver<Message>* source : sources_) source->try_put({});
      graph_->wait_for_all();
      if (!kept_) leave();
    });
  }

  void leave() override {
    sources_.clear();
    async_nodes_.clear();
    nodes_.clear();
    graph_.reset();
  }

 private:
  using Gateway = AsyncNode::gateway_type;

  void make(Workload& workload) {
    flow::graph& graph = graph_.emplace();
    for (int64_t task = 0; task < workload.tasks(); ++task) {
      if (workload.defers(task)) {
        const auto body = [this, &workload, task](Message, Gateway& gateway) noexcept {
          gateway.reserve_wait();
          meetings_.start(workload, task, reinterpret_cast<uintptr_t>(&gateway), end);
        };
        sources_.push_back(&async_nodes_.emplace_back(graph, flow::unlimited, body));
        continue;
      }
      Node& node =
          nodes_.emplace_back(graph, [&workload, task](Message) noexcept { workload.run(task); });
      const auto [first, last] = workload.inputs(task);
      if (last < first) {
        sources_.push_back(&node);
      } else if (workload.defers(first)) {
        flow::make_edge(async_nodes_.back(), node);
      } else {
        for (int64_t input = first; input <= last; ++input) flow::make_edge(nodes_[input], node);
      }
    }
  }

  static void end(uintptr_t token) {
    auto& gateway = *reinterpret_cast<Gateway*>(token);  // NOLINT(performance-no-int-to-ptr)
    gateway.try_put({});
    gateway.release_wait();
  }

  tbb::task_arena arena_;
  bool kept_;
  Meetings meetings_;
  std::optional<flow::graph> graph_;
  std::vector<Node> nodes_;  // Reserved, so that none moves.
  std::vector<AsyncNode> async_nodes_;
  std::vector<flow::receiver<Message>*> sources_;
};

}  // namespace

std::unique_ptr<Contender> tbb_flow_graph(int threads, Flow flow) {
  if (flow == Flow::kLightweight) {
    return std::make_unique<FlowGraph<flow::continue_node<Message, flow::lightweight>,
                                      flow::async_node<Message, Message>>>(threads, false);
  }
  return std::make_unique<
      FlowGraph<flow::continue_node<Message>, flow::async_node<Message, Message, flow::queueing>>>(
      threads, flow == Flow::kKept);
}

}  // namespace tilewire::bench
