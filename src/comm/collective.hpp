// The frame of every collective call: one at a time, and the same verdict on every rank.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.hpp"
#include "comm/communicator.hpp"
#include "comm/wait.hpp"
#include "tilewire/kernels/exchange.hpp"

namespace tilewire {

// A call and its parameters. Ranks compare the hash, and swap the text only if that differs.
class Signature {
 public:
  explicit Signature(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  // `variant` tells apart calls that share the text.
  [[nodiscard]] uint64_t hash(uint64_t variant = 0) const {
    return kernels::vary((hash_ << 1) | 1, variant);
  }

 private:
  std::string text_;
  uint64_t hash_ = 0;
};

struct GpuLaunch {
  void* function;
  cuda::Call call;
  void* args;
  uint32_t blocks = 1;  // as many as the work is worth
  size_t scratch_bytes = 0;
  size_t shared_bytes = 0;
};

class Collective {
 public:
  // Fails, on this rank alone, if the communicator is broken or in another thread's call. Raises
  // what a GPU has found wrong with earlier calls.
  explicit Collective(Communicator& comm);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective();

  [[nodiscard]] Communicator& comm() const { return comm_; }

  // The number of the latest exchange: equal on all ranks, and never repeated.
  [[nodiscard]] uint64_t sequence() const;

  // Runs local work that an exchange will follow. If it throws, the call fails on every rank.
  template <class Work>
  auto prepare(Work work) {
    try {
      return work();
    } catch (const std::exception&) {
      refuse(Failure::current());
    }
  }

  // Runs a step on a GPU that no exchange will follow. If the driver fails it, peers would wait for
  // this rank, so that breaks the communicator. A captured call concerns no peer yet.
  template <class Step>
  auto or_break(Step step) {
    try {
      return step();
    } catch (const Failure& failure) {
      if (captured_ || failure.status() == TW_INVALID_ARGUMENT || comm_.health().broken()) throw;
      throw comm_.health().fail(failure);
    }
  }

  // Stands in for the next exchange, and fails the call on every rank.
  [[noreturn]] void refuse(const Failure& reason);

  // Every rank calls one of these after an exchange that did not agree: `explain` with what it was
  // doing, or `confess` with why it refused.
  [[noreturn]] void explain(std::string_view call);
  [[noreturn]] void confess(tw_status status, std::string_view reason);

  // Runs a kernel on this rank's cores. Its outcome is for the caller to read.
  template <class Kernel>
  void launch(const typename Kernel::Args& args, cpu::Batch batch) {
    const typename Kernel::Layout layout(args, comm_.link().size());
    make_room(layout, batch);
    run<Kernel>(args, layout, batch);
  }

  // The same on a GPU. Unless the call is awaited, `args.report` stays as it is. If the ranks
  // disagree, the Explainer of the call's label fails this call or a later one.
  template <class Kernel>
  void launch(cuda::Entry entry, const cuda::Call& call, typename Kernel::Args args,
              uint32_t blocks) {
    const typename Kernel::Layout layout(args, comm_.link().size());
    launch_on_gpu({comm_.gpu()->function(entry), call, &args, blocks, layout.scratch_bytes,
                   layout.shared_bytes},
                  args.report, sizeof(*args.report));
  }

  // Waits for the GPU's stream, and raises what its kernels found.
  void synchronize();

  // As launch, for a kernel that may make no exchange, in which a rank could have refused.
  template <class Kernel>
  void launch_agreed(const Signature& signature, const typename Kernel::Args& args,
                     cpu::Batch batch) {
    const typename Kernel::Layout layout(args, comm_.link().size());
    make_room(layout, batch);
    agree(signature);
    line_up();  // Every cache then predates every write, so no missing invalidate is lucky.
    try {
      run<Kernel>(args, layout, batch, true);
    } catch (const std::exception&) {
      comm_.abort();  // Unless it is broken already, peers would wait for this rank.
      throw;
    }
  }

  void launch_agreed(const Signature& signature, const GpuLaunch& launch);

  // Earlier puts have then landed, whoever their targets.
  void barrier();

  // Every rank's `own`, by rank.
  template <class T>
  std::vector<T> all_gather(const Signature& signature, const T& own) {
    std::vector<T> all = prepare([&] { return std::vector<T>(comm_.size()); });
    if (!exchange(signature.hash(), own, all.data())) explain(signature.text());
    return all;
  }

  // Runs `work`, which waits for peers by other means, under this communicator's supervision. If it
  // fails on any rank, the call fails on all.
  void wait_elsewhere(const std::function<void(const Patience&)>& work);

 private:
  struct Entering {};
  Collective(Communicator& comm, Entering /*tag*/);

  // A barrier that fails unless all ranks give this signature.
  void agree(const Signature& signature);
  // On sim, a rank leaves an exchange alone; this makes all go on together. False if it cannot.
  bool line_up();

  template <class Layout>
  void make_room(const Layout& layout, cpu::Batch batch) {
    if (comm_.sim() == nullptr) prepare([&] { comm_.device().prepare(layout, batch); });
  }

  template <class Kernel>
  void run(const typename Kernel::Args& args, const typename Kernel::Layout& layout,
           cpu::Batch batch, bool uses_windows = false) {
    Wait wait(comm_, unfinished());
    const int64_t timeout_ns = comm_.heritage().patience.timeout_ns;
    if (sim::Device* sim = comm_.sim()) {
      const kernels::Ending ending = sim->run<Kernel>(
          {batch.cores != 0 ? batch.cores : sim->choose_cores(), layout.scratch_bytes,
           layout.shared_bytes, &wait, timeout_ns, uses_windows},
          comm_.link(), args);
      if (ending != kernels::Ending::kDone || wait.interrupted()) throw give_up(wait, ending);
      return;
    }
    std::optional<Failure> failure;
    const bool finished = comm_.device().launch<Kernel>(
        comm_.link(), args, layout, batch, wait, timeout_ns,
        [&](kernels::Ending ending) { failure = give_up(wait, ending); });
    if (failure) throw Failure(*failure);
    if (!finished || wait.interrupted()) throw wait.give_up();
  }

  template <class T>
  bool exchange(uint64_t signature, const T& own, T* all) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kernels::control::kBodyBytes);
    return exchange({signature, &own, sizeof(T)}, all);
  }
  bool exchange(const kernels::Notice& notice, void* bodies);

  // The peers that left before they had finished this call.
  [[nodiscard]] Health::Matters unfinished() const;
  Failure give_up(Wait& wait, kernels::Ending ending);
  Failure time_out(const std::vector<int>& absent, std::string_view diagnosis);

  // In collective_gpu.cpp:
  void launch_on_gpu(const GpuLaunch& launch, void* report, size_t report_bytes);
  bool exchange_on_gpu(const kernels::Notice& notice, void* bodies);
  shm::Block workspace_for(const GpuLaunch& launch);
  void enqueue(const GpuLaunch& launch, const shm::Block& workspace);
  void meet_siblings();
  // `awaited`: the latest launch may be an exchange whose caller explains its disagreement.
  void raise_halt(bool awaited = false);

  Communicator& comm_;
  bool captured_ = false;
  bool explaining_ = false;
};

}  // namespace tilewire
