#include "comm/join.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "base/machine.hpp"
#include "bootstrap/meeting.hpp"
#include "comm/collective.hpp"
#include "comm/gpu_joiner.hpp"
#include "tilewire/kernels/control.hpp"
#include "transports/shm/segment.hpp"

namespace tilewire {
namespace {

constexpr int64_t kDefaultTimeoutMs = 60'000;

// What each rank's letter says. Its segment and its lifeline come with it, and from rank 0 of a new
// simulation, its stage.
struct Profile {
  uint64_t arena_bytes = 0;
  uint64_t counter_start = 0;
  DeviceKind device = DeviceKind::kCpu;
  uint64_t sim_seed = 0;
  cpu::Allowance allowance;
  GpuJoiner::Profile gpu;
  Digest host{};
};
static_assert(sizeof(Profile) <= sizeof(Letter::body));

template <class Action>
void attempt(std::optional<Failure>& failure, Action action) {
  if (failure) return;
  try {
    action();
  } catch (const std::exception&) {
    failure = Failure::current();
  }
}

class Joiner {
 public:
  // `inherited` is a parent's budget, which already allows for ranks outside the new group.
  Joiner(const Invitation& invitation, Heritage heritage, bool inherited)
      : rank_(invitation.rank),
        size_(invitation.size),
        heritage_(std::move(heritage)),
        inherited_(inherited) {
    std::memcpy(&identity_, invitation.job.data(), sizeof(identity_));
  }

  std::shared_ptr<Communicator> meet(Meeting& meeting, std::optional<Failure> failure) {
    Letter own;
    attempt(failure, [&] { own = introduce(); });
    std::vector<Letter> letters = meeting.all_gather(std::move(own), failure);
    attempt(failure, [&] { read_profiles(letters); });
    // Only a rank that has failed can be in another round than its peers, which then ends it.
    if (gpu_joiner_) join_gpus(meeting, failure);
    std::shared_ptr<Communicator> comm;
    attempt(failure, [&] { comm = assemble(letters); });
    letters.clear();
    meeting.all_gather({}, failure);
    if (Gpu* gpu = comm->gpu()) {
      test_gpu(*comm);
      // In one stream, two threads' kernels could each stand before the one that a peer waits for.
      if (!heritage_.settings.shares_gpu) gpu->set_stream(nullptr);
      log()(LogLevel::kInfo, "joined {} ranks; {} SMs of GPU {}", size_, gpu->sms(), gpu->index());
      return comm;
    }
    const cpu::Budget& budget = heritage_.budget;
    log()(LogLevel::kInfo, "joined {} ranks over shared memory; {} thread(s) on {:.2g} core(s), {}",
          size_, budget.threads, budget.cores, cpu::instruction_set());
    return comm;
  }

 private:
  [[nodiscard]] Log log() const { return {heritage_.settings.log, rank_}; }

  Letter introduce() {
    const Settings& settings = heritage_.settings;
    memory_bytes_ = machine::memory_bytes();
    size_t wanted = settings.memory_limit.value_or(memory_bytes_);
    if (settings.device == DeviceKind::kCuda) {
      gpu_joiner_.emplace(heritage_.settings, rank_, size_);
      wanted = kernels::round_up(kernels::control::bytes(size_), shm::kChunkBytes);
    }
    const Profile profile{shm::affordable_bytes(wanted, size_),
                          settings.counter_start,
                          settings.device,
                          settings.sim_seed,
                          {machine::cores(), machine::core_quota(),
                           static_cast<uint32_t>(settings.threads.value_or(0))},
                          gpu_joiner_ ? gpu_joiner_->profile() : GpuJoiner::Profile{},
                          digest(settings.host)};
    Letter letter;
    std::memcpy(letter.body.data(), &profile, sizeof(profile));
    letter.descriptors.push_back(shm::create_segment(profile.arena_bytes));
    auto [read_end, write_end] = Fd::pipe();
    letter.descriptors.push_back(std::move(read_end));
    own_lifeline_ = std::move(write_end);
    if (settings.device == DeviceKind::kSim && !inherited_ && rank_ == 0) {
      letter.descriptors.push_back(shm::create_segment(stage_bytes()));
    }
    return letter;
  }

  [[nodiscard]] size_t stage_bytes() const {
    return kernels::round_up(sim::Stage::bytes(size_), shm::kChunkBytes);
  }

  void read_profiles(const std::vector<Letter>& letters) {
    profiles_.resize(size_);
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(static_cast<void*>(&profiles_[rank]), letters[rank].body.data(), sizeof(Profile));
    }
    heritage_.settings.counter_start = profiles_[0].counter_start;
    const DeviceKind kind = std::ranges::max(profiles_, {}, &Profile::device).device;
    std::vector<int> users;
    for (int rank = 0; rank < size_; ++rank) {
      if (profiles_[rank].device == kind) users.push_back(rank);
    }
    if (std::cmp_not_equal(users.size(), size_)) {
      fail(TW_MISMATCH, "the ranks disagree: the device (TILEWIRE_DEVICE) is {} only on {}",
           device_name(kind), name_ranks(users));
    }
  }

  void join_gpus(Meeting& meeting, std::optional<Failure>& failure) {
    Letter own;
    attempt(failure, [&] {
      std::vector<GpuJoiner::Profile> gpus(size_);
      std::ranges::transform(profiles_, gpus.begin(), &Profile::gpu);
      own = gpu_joiner_->share(std::move(gpus));
    });
    const std::vector<Letter> letters = meeting.all_gather(std::move(own), failure);
    attempt(failure, [&] { gpu_ = gpu_joiner_->assemble(heritage_.settings, letters); });
  }

  // The self-test: every rank's kernel runs beside the others', writes to each, and reads it back.
  void test_gpu(Communicator& comm) const {
    static const Signature kSignature("self-test");
    const auto pattern = [this](int rank) { return digest(fmt::format("{} {}", identity_, rank)); };
    const std::vector<Digest> seen = Collective(comm).all_gather(kSignature, pattern(rank_));
    for (int rank = 0; rank < size_; ++rank) {
      if (seen[rank] == pattern(rank)) continue;
      throw comm.health().fail(
          {TW_DEVICE_FAULT,
           fmt::format("the GPU's self-test failed: rank {} got wrong data from rank {}", rank_,
                       rank)});
    }
  }

  void start_simulation(const Letter& first) {
    const Fd& segment = first.descriptors.at(2);
    auto mapping = std::make_shared<shm::Mapping>(
        std::move(shm::map_segments(std::array{segment.get()}, stage_bytes())[0]));
    shm::reserve_pages(segment, *mapping, 0, stage_bytes());
    mapping->withhold_from_children();
    heritage_.budget = {};  // Nothing may depend on the machine.
    heritage_.world = std::make_shared<sim::World>(
        std::shared_ptr<sim::Stage>(mapping, reinterpret_cast<sim::Stage*>(mapping->data())),
        sim::World::Options{static_cast<uint32_t>(rank_), static_cast<uint32_t>(size_),
                            profiles_[0].sim_seed, heritage_.settings.sim_drop,
                            heritage_.patience.timeout_ns, log()});
  }

  std::shared_ptr<Communicator> assemble(std::vector<Letter>& letters) {
    std::vector<cpu::Allowance> allowances;
    std::vector<int> segments;
    std::vector<Fd> lifelines;
    for (int rank = 0; rank < size_; ++rank) {
      allowances.push_back(profiles_[rank].allowance);
      segments.push_back(letters[rank].descriptors.at(0).get());
      lifelines.push_back(std::move(letters[rank].descriptors.at(1)));
    }
    if (!inherited_) {
      heritage_.budget = cpu::Budget::of(allowances, rank_);
      if (heritage_.settings.device == DeviceKind::kSim) start_simulation(letters[0]);
    }

    // Every rank maps every arena, so the poorest rank sets the size of all.
    const size_t bytes = std::ranges::min(profiles_, {}, &Profile::arena_bytes).arena_bytes;
    const size_t head_bytes = kernels::control::bytes(size_);
    if (bytes < head_bytes) {
      fail(TW_OUT_OF_MEMORY,
           "needs {} MiB of shared memory to start, but some rank's limits allow "
           "{} MiB (see TILEWIRE_MEMORY_LIMIT, ulimit -v and ulimit -f)",
           kernels::round_up(head_bytes, shm::kChunkBytes) >> 20, bytes >> 20);
    }
    std::vector<shm::Mapping> mappings = shm::map_segments(segments, bytes);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) mappings[peer].withhold_from_children();
    }
    const shm::Link link(mappings[0].data(), bytes, rank_, size_);
    auto arena = std::make_shared<shm::Arena>(
        std::move(letters[rank_].descriptors[0]), std::move(mappings[rank_]), head_bytes,
        heritage_.settings.cache_limit.value_or(memory_bytes_ / 4 / size_), log());
    return std::make_shared<Communicator>(Communicator::Parts{
        heritage_, link, std::move(mappings), std::move(arena), std::move(own_lifeline_),
        std::move(lifelines), identity_, std::move(gpu_),
        Topology(profiles_ | std::views::transform(&Profile::host))});
  }

  int rank_;
  int size_;
  Heritage heritage_;
  bool inherited_;
  uint64_t identity_ = 0;
  size_t memory_bytes_ = 0;
  Fd own_lifeline_;
  std::vector<Profile> profiles_;
  std::optional<GpuJoiner> gpu_joiner_;
  std::unique_ptr<Gpu> gpu_;
};

}  // namespace

std::shared_ptr<Communicator> join(const std::function<Invitation(const Settings&)>& invite,
                                   const Settings& settings, Patience patience) {
  if (patience.timeout_ns == 0) {
    patience.timeout_ns = settings.timeout_ms.value_or(kDefaultTimeoutMs) * kNsPerMs;
  }
  const Invitation invitation = invite(settings);
  try {
    Meeting meeting(invitation, patience, {});
    return Joiner(invitation, {settings, patience, {}, {}}, false).meet(meeting, settings.fault);
  } catch (const Failure& failure) {
    if (failure.status() == TW_PEER_LOST || failure.status() == TW_ABORTED) {
      excuse_to_launcher(settings);
    }
    throw;
  }
}

std::shared_ptr<Communicator> split(Collective& call, int color, int key) {
  struct Wish {
    int color;
    int key;
    Digest job;  // The group takes its first member's.
  };
  static const Signature kSignature("split");
  Communicator& parent = call.comm();
  Meeting::Seat seat = call.prepare([] { return Meeting::Seat(); });
  const Wish own = call.prepare([&] { return Wish{color, key, random_digest()}; });
  const std::vector<Wish> wishes = call.all_gather(kSignature, own);

  std::shared_ptr<Communicator> part;
  call.wait_elsewhere([&](const Patience& patience) {
    if (color < 0) return;
    std::vector<int> members;
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (wishes[rank].color == color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
    const Invitation invitation{
        static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin()),
        static_cast<int>(members.size()), wishes[members[0]].job};
    Meeting meeting(invitation, patience, std::move(seat), members);
    part = Joiner(invitation, parent.heritage(), true).meet(meeting, std::nullopt);
  });
  return part;
}

}  // namespace tilewire
