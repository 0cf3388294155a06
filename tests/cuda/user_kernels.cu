#include "all_reduce.hpp"
#include "tilewire/cuda/launch.cuh"
#include "tilewire/kernels/copy.hpp"
#include "tilewire/kernels/poller.hpp"
#include "user_kernels.hpp"

namespace tilewire::test {
namespace {

using kernels::Step;

struct PassOnArgs {
  tw_window_view window;
  const void* source;
  size_t bytes;
  uint64_t count;
};

template <class Link>
class PassOn {
  using Poller = kernels::Poller<cuda::Core>;

 public:
  __device__ PassOn(cuda::Core& core, const Link& link, const PassOnArgs& args, void* shared)
      : list_(static_cast<kernels::ConditionList*>(shared)), reader_(list_, 0), poller_(&kind_) {
    const kernels::Window window(link, args.window);
    const uint32_t next = (link.rank() + 1) % link.size();
    const uint32_t previous = (link.rank() + link.size() - 1) % link.size();
    kernels::CopyEvent event;
    const kernels::Copy copy{window.data(next), args.source, args.bytes};
    if (kernels::CopyChannel({}, 0).submit(core, copy, event) && event.done(core)) {
      window.signal(core, next, 0);
    }
    core.release(&list_->posted, 0);
    core.release(&list_->taken, 0);
    poller_.use(&waiting_, 1);
    const kernels::Condition arrival{nullptr,
                                     window.counter(previous, 0),
                                     window.value_after(args.count),
                                     nullptr,
                                     nullptr,
                                     INT64_MAX / 2,
                                     0,
                                     -1};
    held_ = !kernels::ConditionWriter(list_, 0).post(core, arrival);
  }

  __device__ Step step(cuda::Core& core) {
    poller_.poll(core, 1, core.now_ns(), *this);
    poller_.collect(core, reader_, core.now_ns(), *this);
    return held_ ? Step::kDone : Step::kBlocked;
  }

  __device__ bool abandons(const kernels::Condition&) const { return false; }
  __device__ void ended(const kernels::Condition&, kernels::Verdict, uint64_t) { held_ = true; }

 private:
  kernels::Kind<cuda::Core> kind_{kernels::poll_counter<cuda::Core>, nullptr, nullptr};
  kernels::ConditionList* list_;
  kernels::ConditionReader reader_;
  Poller poller_;
  Poller::Waiting waiting_{};
  bool held_ = false;
};

}  // namespace

void launch_all_reduce(const Comm& comm, const Window& window, float* values, uint64_t round) {
  static_assert(kReducedValues == example::kParts * example::kPartLength);
  static_assert(kReduceSignals == example::kParts);
  cuda::launch<example::AllReduce>(comm, example::Args{window.view(), values, round},
                                   {"all-reduce", example::kParts, comm.size() * sizeof(tw_term)});
}

void launch_pass_on(const Comm& comm, const Window& window, const void* source, size_t bytes,
                    uint64_t count) {
  cuda::launch<PassOn>(comm, PassOnArgs{window.view(), source, bytes, count},
                       {"pass on", 1, 0, sizeof(kernels::ConditionList)});
}

}  // namespace tilewire::test
