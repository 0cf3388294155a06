// Collective calls on a GPU, whose kernels run, and fail, after the host has gone on.
#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <utility>

#include "comm/collective.hpp"
#include "comm/gpu_wait.hpp"
#include "tilewire/kernels/gather.hpp"

namespace tilewire {
namespace {

// With a GPU, the host's arena carries no exchanges, and its sequence word counts line-ups.
uint64_t* line_ups_of(const Link& link, uint32_t rank) {
  return link.direct<uint64_t>(rank, kernels::control::kSequence);
}

// Siblings may have enqueued different numbers of calls behind a disagreement, so explaining one
// moves the count on to the next multiple of this.
constexpr uint64_t kLineUpsPerEra = uint64_t{1} << 40;

struct AwaitSiblings {
  [[nodiscard]] bool behind(int sibling) const {
    // Pairs with the release in Collective::meet_siblings.
    return !cpu::Core::reached(line_ups_of(link, sibling), count);
  }
  template <class Core>
  kernels::Step step(Core& /*core*/) const {
    return std::ranges::any_of(siblings, [this](int sibling) { return behind(sibling); })
               ? kernels::Step::kBlocked
               : kernels::Step::kDone;
  }

  const Link& link;
  std::span<const int> siblings;
  uint64_t count;
};

uint32_t blocks_of(const GpuLaunch& launch, const Gpu& gpu) {
  return std::clamp(launch.blocks, 1U, gpu.sms());
}

bool scratch_is_near(const GpuLaunch& launch) {
  return launch.scratch_bytes <= cuda::kMostNearScratch;
}

}  // namespace

// Much of what a thread may do, such as freeing memory, waits for every kernel of the process. So
// no rank launches before its siblings are about to, or returns before they have.
void Collective::meet_siblings() {
  const Link& link = comm_.link();
  uint64_t* own = line_ups_of(link, link.rank());
  const AwaitSiblings kernel{link, comm_.gpu()->siblings(), *own + 1};
  if (kernel.siblings.empty()) return;
  cpu::Core::release(own, kernel.count);  // Pairs with the wait in AwaitSiblings.
  link.wake(link, {0, link.size()});
  Wait wait(comm_, [&kernel](int peer, Health::Exit exit) {
    if (std::ranges::contains(kernel.siblings, peer)) return kernel.behind(peer);
    return exit != Health::Exit::kClosed;
  });
  if (wait.run(kernel, comm_.heritage().patience.timeout_ns)) return;
  std::vector<int> absent;
  std::ranges::copy_if(kernel.siblings, std::back_inserter(absent),
                       [&](int sibling) { return kernel.behind(sibling); });
  throw time_out(absent, "");
}

shm::Block Collective::workspace_for(const GpuLaunch& launch) {
  if (captured_ && launch.call.awaited) {
    reject(
        "this call waits for the GPU, so it cannot be captured in a graph; only the dispatch and "
        "combine of a layer with max_tokens can");
  }
  Gpu& gpu = *comm_.gpu();
  const size_t bytes = blocks_of(launch, gpu) *
                       (launch.shared_bytes + (scratch_is_near(launch) ? 0 : launch.scratch_bytes));
  return bytes == 0 ? shm::Block() : prepare([&] { return gpu.allocate(bytes); });
}

void Collective::enqueue(const GpuLaunch& launch, const shm::Block& workspace) {
  Gpu& gpu = *comm_.gpu();
  const uint32_t blocks = blocks_of(launch, gpu);
  const bool near = scratch_is_near(launch);
  char* shared = workspace ? workspace.data() : nullptr;
  cuda::Frame frame{gpu.link(),
                    &gpu.record(),
                    comm_.heritage().patience.timeout_ns,
                    shared,
                    near ? nullptr : shared + (blocks * launch.shared_bytes),
                    launch.scratch_bytes};
  cuda::Call call = launch.call;
  std::array<void*, 3> parameters{&frame, launch.args, &call};  // A caller's kernel takes two.
  or_break([&] {
    if (!captured_) meet_siblings();
    gpu.launch(launch.function, blocks, near ? launch.scratch_bytes : 0, parameters.data());
    if (captured_) return;
    meet_siblings();
    gpu.mark();
  });
}

void Collective::synchronize() {
  if (captured_) reject("a stream that is being captured cannot be waited for");
  or_break([this] { comm_.gpu()->mark(); });
  await_mark(comm_);
  raise_halt();
}

void Collective::raise_halt(bool awaited) {
  Gpu& gpu = *comm_.gpu();
  const cuda::Halt halt = gpu.halt();
  const auto origin = static_cast<int>(halt.rank);
  Health& health = comm_.health();
  switch (halt.cause) {
    case cuda::Cause::kNone:
      return;
    case cuda::Cause::kDisagreed:
      if (captured_) reject("an earlier call has failed: synchronize before capturing");
      if (const cuda::Record& record = gpu.record(); record.label != 0) {
        gpu.explainer(record.label)(*this, record);
      }
      if (awaited) return;
      explain("a call that it left unfinished");
    case cuda::Cause::kTimedOut: {
      if (origin != comm_.rank()) {
        throw health.fail_for_peer(timeout_of(origin));
      }
      std::vector<int> absent;
      for (int rank = 0; rank < comm_.size(); ++rank) {
        if (gpu.record().absent[rank] != 0) absent.push_back(rank);
      }
      throw time_out(absent, "");
    }
    case cuda::Cause::kDeparted:
      if (health.broken()) throw health.cause();
      throw health.fail_for_peer(health.blame_departed(origin));
  }
}

void Collective::launch_on_gpu(const GpuLaunch& launch, void* report, size_t report_bytes) {
  if (comm_.health().peers_left()) {  // None of them will make this exchange.
    comm_.health().check([](int /*peer*/, Health::Exit /*exit*/) { return true; });
  }
  enqueue(launch, workspace_for(launch));
  if (!launch.call.awaited) return;
  await_mark(comm_);
  raise_halt(true);
  std::memcpy(report, comm_.gpu()->record().report, report_bytes);
}

void Collective::launch_agreed(const Signature& signature, const GpuLaunch& launch) {
  const shm::Block workspace = workspace_for(launch);
  agree(signature);
  enqueue(launch, workspace);
  // Such a kernel cannot tell whom it waits for. A peer that has closed had finished its own.
  Wait wait(comm_, [](int /*peer*/, Health::Exit exit) { return exit != Health::Exit::kClosed; });
  poll_gpu(comm_, wait, INT64_MAX, [this] { return comm_.gpu()->reached_mark(); });
  raise_halt();
}

bool Collective::exchange_on_gpu(const kernels::Notice& notice, void* bodies) {
  Gpu& gpu = *comm_.gpu();
  const bool resumes = std::exchange(explaining_, false);
  if (resumes) {
    // Relaxed: no kernel writes it until the one below has cleared the GPU's own word.
    __atomic_store_n(&gpu.record().halt, 0, __ATOMIC_RELAXED);
    uint64_t* line_ups = line_ups_of(comm_.link(), comm_.link().rank());
    cpu::Core::release(line_ups, kernels::round_up(*line_ups + 1, kLineUpsPerEra));
  }
  char* received = gpu.bodies() + kernels::control::kBodyBytes;
  if (notice.bytes != 0) std::memcpy(gpu.bodies(), notice.body, notice.bytes);
  kernels::GatherArgs args{{notice.signature, gpu.bodies(), notice.bytes}, received, nullptr};
  kernels::Outcome outcome{};
  launch_on_gpu({gpu.function(cuda::Entry::kGather), {.resumes = resumes}, &args}, &outcome,
                sizeof(outcome));
  if (outcome != kernels::Outcome::kDone) return false;
  if (notice.bytes != 0) std::memcpy(bodies, received, notice.bytes * comm_.size());
  return true;
}

}  // namespace tilewire
