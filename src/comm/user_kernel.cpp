#include "comm/user_kernel.hpp"

namespace tilewire {
namespace {

using kernels::kLineBytes;
using kernels::round_up;

class CpuServices final : public host::Services {
 public:
  explicit CpuServices(cpu::Core& core) : core_(core) {}

  [[nodiscard]] int64_t now_ns() const override { return cpu::Core::now_ns(); }
  void arrive() override { core_.arrive(); }
  bool all_arrived(Place /*place*/) override { return core_.all_arrived(); }
  void copy(void* target, const void* source, size_t bytes, Place /*place*/) override {
    cpu::Core::copy(target, source, bytes);
  }
  void fan_out(void* const* targets, size_t count, const void* source, size_t bytes,
               Place /*place*/) override {
    core_.fan_out(targets, count, source, bytes);
  }
  bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
           kernels::Use use, Place /*place*/) override {
    return core_.sum(target, dtype, terms, count, elements, use);
  }
  void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements,
                Place /*place*/) override {
    cpu::Core::quantize(target, packed, source, dtype, elements);
  }
  void drain(Place /*place*/) override { core_.drain(); }

 private:
  cpu::Core& core_;
};

class NetworkServices final : public host::NetworkServices {
 public:
  explicit NetworkServices(Transport* network) : network_(network) {}

  [[nodiscard]] bool reaches(uint32_t peer) const override { return network_->reaches(peer); }
  void put(uint32_t peer, size_t offset, const void* source, size_t bytes) override {
    network_->put(peer, offset, source, bytes);
  }
  void signal(uint32_t peer, size_t offset, uint64_t value) override {
    network_->signal(peer, offset, value);
  }
  void mark(uint32_t peer, size_t offset, uint64_t value) override {
    network_->mark(peer, offset, value);
  }

 private:
  Transport* network_;
};

void wake(const kernels::DirectLink& link, kernels::Range peers) { Link(link).wake(link, peers); }

// The caller's state lies at the start of each core's scratch.
class Adapter {
 public:
  struct Args : UserKernel {
    NetworkServices* network;  // null on one host
  };

  struct Layout {
    Layout(const Args& args, uint32_t /*ranks*/)
        : scratch_bytes(state_bytes(args) + round_up(args.scratch_bytes, kLineBytes)),
          shared_bytes(round_up(args.shared_bytes, kLineBytes)) {}

    size_t scratch_bytes;
    size_t shared_bytes;
  };

  template <class Core>
  Adapter(Core& core, const Link& link, const Args& args, void* shared)
      : args_(args),
        network_(link.network()),
        state_(core.scratch()),
        context_{{core.index(), core.count(), kernels::at<char>(state_, state_bytes(args))},
                 {link, args.network, wake},
                 shared,
                 nullptr,
                 nullptr} {}

  kernels::Step step(cpu::Core& core) {
    // A put never waits, so it is between steps that the network holds a kernel back.
    if (network_ != nullptr) {
      const size_t before = std::exchange(backlog_, network_->backlog());
      if (backlog_ > kMostBacklogBytes) {
        return backlog_ < before ? kernels::Step::kAdvanced : kernels::Step::kBlocked;
      }
    }
    CpuServices services(core);
    return step(&services, nullptr);
  }
  kernels::Step step(sim::Core& core) { return step(nullptr, &core.server()); }

 private:
  static constexpr size_t kMostBacklogBytes = 4 * Transport::kAmpleBytes;

  static size_t state_bytes(const Args& args) { return round_up(args.state_bytes, kLineBytes); }

  kernels::Step step(host::Services* cpu, host::SimServices* sim) {
    tw_core context = context_;
    context.cpu = cpu;
    context.sim = sim;
    if (!std::exchange(started_, true)) args_.start(state_, &context, args_.args);
    return static_cast<kernels::Step>(args_.step(state_, &context));
  }

  const Args& args_;
  Transport* network_;
  size_t backlog_ = 0;
  void* state_;
  tw_core context_;
  bool started_ = false;
};

}  // namespace

void launch(Collective& call, const UserKernel& kernel) {
  const Signature signature =
      call.prepare([&] { return Signature(fmt::format("launch(\"{}\")", kernel.name)); });
  if (kernel.gpu_function != nullptr) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the driver only reads it
    void* args = const_cast<void*>(kernel.args);
    call.launch_agreed(signature, {kernel.gpu_function,
                                   {},
                                   args,
                                   kernel.cores,
                                   round_up(kernel.scratch_bytes, kLineBytes),
                                   round_up(kernel.shared_bytes, kLineBytes)});
    return;
  }
  Communicator& comm = call.comm();
  NetworkServices network(comm.network());
  comm.note_puts();
  call.launch_agreed<Adapter>(signature, {kernel, comm.network() != nullptr ? &network : nullptr},
                              {.cores = kernel.cores});
}

}  // namespace tilewire
