#include "comm/join.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "base/machine.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/tcp.hpp"
#include "comm/collective.hpp"
#include "comm/exit.hpp"
#include "comm/gpu_joiner.hpp"
#include "comm/network_joiner.hpp"
#include "comm/traffic.hpp"
#include "tilewire/kernels/control.hpp"
#include "transports/shm/segment.hpp"

namespace tilewire {
namespace {

constexpr int64_t kDefaultTimeoutMs = 60'000;

// What each rank's letter says. On its own host, its segment and its lifeline come with it, and
// from rank 0 of a new simulation, its stage.
struct Profile {
  uint64_t arena_bytes = 0;
  uint64_t counter_start = 0;
  DeviceKind device = DeviceKind::kCpu;
  uint64_t sim_seed = 0;
  cpu::Allowance allowance;
  GpuJoiner::Profile gpu;
  TransportKind transport = TransportKind::kAuto;
  Digest host{};     // Ranks with equal ones can share memory,
  Digest label{};    // and do if these are equal too.
  Digest session{};  // Rank 0's is everyone's.
};
static_assert(sizeof(Profile) <= sizeof(Letter::body));

template <class Action>
void attempt(std::optional<Failure>& failure, Action action) {
  if (failure) return;
  try {
    action();
  } catch (const std::exception&) {
    failure = Failure::current();
    if (failure->status() == TW_INTERRUPTED) throw;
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
    // While this rank waits elsewhere, it must still hear of a failure at the meeting.
    meeting_ = &meeting;
    const Patience patience{heritage_.patience.timeout_ns, looks_up, this};

    Letter own;
    attempt(failure, [&] { own = introduce(); });
    std::vector<Fd> descriptors;
    if (meeting.is_wide()) descriptors.swap(own.descriptors);
    std::vector<Letter> letters = meeting.all_gather(std::move(own), failure);
    attempt(failure, [&] { read_profiles(letters); });
    std::optional<Meeting> local;
    if (meeting.is_wide()) {
      attempt(failure, [&] { meet_locally(local, patience, std::move(descriptors), letters); });
    }
    // Only a rank that has failed can be in another round than its peers, which then ends it.
    if (gpu_joiner_ && meeting.is_wide()) {
      attempt(failure, [&] { join_gpus(local.value(), failure); });
    } else if (gpu_joiner_) {
      join_gpus(meeting, failure);
    }
    if (networked_) join_network(patience, failure);
    std::shared_ptr<Communicator> comm;
    attempt(failure, [&] { comm = assemble(letters); });
    letters.clear();
    meeting.all_gather({}, failure);
    if (networked_) {
      attempt(failure, [&] { test_network(comm); });
      meeting.all_gather({}, failure);
    }
    if (Gpu* gpu = comm->gpu()) {
      test_gpu(*comm);
      // In one stream, two threads' kernels could each stand before the one that a peer waits for.
      if (!heritage_.settings.shares_gpu) gpu->set_stream(nullptr);
      log()(LogLevel::kInfo, "joined {} ranks; {} SMs of GPU {}", size_, gpu->sms(), gpu->index());
      return comm;
    }
    const cpu::Budget& budget = heritage_.budget;
    const std::string means =
        networked_ ? fmt::format("{} between {} hosts, at {}", comm->network()->name(),
                                 comm->topology().hosts(), interface_)
                   : "shared memory";
    log()(LogLevel::kInfo, "joined {} ranks over {}; {} thread(s) on {:.2g} core(s), {}", size_,
          means, budget.threads, budget.cores, cpu::instruction_set());
    return comm;
  }

 private:
  [[nodiscard]] Log log() const { return {heritage_.settings.log, rank_}; }

  static int looks_up(void* context) {
    const auto& self = *static_cast<Joiner*>(context);
    self.meeting_->check();
    return self.heritage_.patience.interrupted() ? 1 : 0;
  }

  [[nodiscard]] bool maps(int rank) const {
    return !networked_ || topology_.host_of(rank) == topology_.host_of(rank_);
  }

  Letter introduce() {
    const Settings& settings = heritage_.settings;
    memory_bytes_ = machine::memory_bytes();
    size_t wanted = settings.memory_limit.value_or(memory_bytes_);
    if (settings.device == DeviceKind::kCuda) {
      gpu_joiner_.emplace(heritage_.settings, rank_, size_);
      wanted = kernels::round_up(kernels::control::bytes(size_), shm::kChunkBytes);
    }
    const bool alone = settings.transport == TransportKind::kUcx && settings.host.empty();
    const Profile profile{
        shm::affordable_bytes(wanted, size_),
        settings.counter_start,
        settings.device,
        settings.sim_seed,
        {machine::cores(), machine::core_quota(),
         static_cast<uint32_t>(settings.threads.value_or(0)), machine::kernel_id()},
        gpu_joiner_ ? gpu_joiner_->profile() : GpuJoiner::Profile{},
        settings.transport,
        machine::host_id(),
        alone ? random_digest() : digest(settings.host),
        random_digest()};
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
    heritage_.session = profiles_[0].session;
    topology_ = Topology(profiles_ | std::views::transform([](const Profile& profile) {
                           return std::pair(profile.host, profile.label);
                         }));
    networked_ = needs_network();
  }

  // Labels alone do not: with every arena mapped, they change only who sends what to whom.
  [[nodiscard]] bool needs_network() const {
    const auto first_with = [this](TransportKind kind) {
      return std::ranges::find(profiles_, kind, &Profile::transport) - profiles_.begin();
    };
    const auto shm = first_with(TransportKind::kShm);
    const auto ucx = first_with(TransportKind::kUcx);
    if (shm != size_ && ucx != size_) {
      fail(TW_MISMATCH,
           "the ranks disagree: TILEWIRE_TRANSPORT is shm on rank {} and ucx on rank {}", shm, ucx);
    }
    const DeviceKind device = profiles_[0].device;
    if (shm == size_ && device == DeviceKind::kCpu) return topology_.hosts() > 1;
    const std::string limit =
        shm != size_ ? fmt::format("TILEWIRE_TRANSPORT is shm on rank {}", shm)
                     : fmt::format("the device {} works on one host only", device_name(device));
    for (int rank = 0; rank < size_; ++rank) {
      if (profiles_[rank].host == profiles_[0].host) continue;
      fail(TW_UNSUPPORTED, "ranks 0 and {} are on different hosts or network namespaces, but {}",
           rank, limit);
    }
    if (ucx != size_ && topology_.hosts() > 1) {
      fail(TW_UNSUPPORTED, "TILEWIRE_TRANSPORT is ucx, but {}", limit);
    }
    return false;
  }

  // After a wide meeting, the ranks that share memory swap their descriptors.
  void meet_locally(std::optional<Meeting>& local, const Patience& patience,
                    std::vector<Fd> descriptors, std::vector<Letter>& letters) const {
    std::vector<int> members;
    std::vector<int> names;
    for (int rank = 0; rank < size_; ++rank) {
      if (!maps(rank)) continue;
      members.push_back(rank);
      names.push_back(meeting_->name(rank));
    }
    const Invitation invitation{
        static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
        static_cast<int>(members.size()), derive(heritage_.session, std::to_string(members[0]))};
    std::vector<Letter> near = local.emplace(invitation, patience, Meeting::Seat(), names)
                                   .all_gather({{}, std::move(descriptors)}, std::nullopt);
    for (size_t i = 0; i < members.size(); ++i) {
      letters[members[i]].descriptors = std::move(near[i].descriptors);
    }
  }

  void join_network(const Patience& patience, std::optional<Failure>& failure) {
    Letter own;
    attempt(failure, [&] {
      if (const std::string& chosen = heritage_.settings.interface; !chosen.empty()) {
        heritage_.address = Address::outward(chosen);
      } else if (heritage_.address.family() == AF_UNSPEC) {
        heritage_.address = meeting_->is_wide() ? meeting_->address() : Address::loopback();
      }
      interface_ = heritage_.address.interface();
      own = network_joiner_.emplace(rank_, topology_, heritage_.address, heritage_.session).share();
    });
    const std::vector<Letter> letters = meeting_->all_gather(std::move(own), failure);
    attempt(failure, [&] { network_joiner_->connect(letters, patience); });
  }

  // UCX connects on first use, so every peer is asked for an answer now.
  static void test_network(const std::shared_ptr<Communicator>& comm) {
    settle_at_exit(comm);
    const Link& link = comm->link();
    for (uint32_t peer = 0; peer < link.size(); ++peer) {
      if (!link.maps(peer)) comm->network()->get(peer, 0, nullptr, 0);
    }
    Wait wait(*comm, [](int /*peer*/, Health::Exit /*exit*/) { return true; });
    Traffic(*comm, wait).flush({0, link.size()});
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
    Health::Lifelines lifelines{std::move(own_lifeline_), std::vector<Fd>(size_), {}};
    for (int rank = 0; rank < size_; ++rank) {
      allowances.push_back(profiles_[rank].allowance);
      segments.push_back(maps(rank) ? letters[rank].descriptors.at(0).get() : -1);
      if (maps(rank)) lifelines.near[rank] = std::move(letters[rank].descriptors.at(1));
    }
    if (!inherited_) {
      heritage_.budget = cpu::Budget::of(allowances, rank_);
      if (heritage_.settings.device == DeviceKind::kSim) start_simulation(letters[0]);
    }

    // Arenas lie at equal distances, so the poorest rank sets the size of all.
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
    const kernels::DirectLink direct(mappings[0].data(), bytes, rank_, size_);
    const auto neighbours =
        std::ranges::count(allowances, allowances[rank_].machine, &cpu::Allowance::machine);
    auto arena = std::make_shared<shm::Arena>(
        std::move(letters[rank_].descriptors[0]), std::move(mappings[rank_]), head_bytes,
        heritage_.settings.cache_limit.value_or(memory_bytes_ / 4 / neighbours), log());
    std::unique_ptr<Transport> network;
    if (network_joiner_) {
      network = network_joiner_->start({{direct.direct(rank_, 0), bytes},
                                        kernels::control::notice(0, 0),
                                        &Link(direct).bell(rank_)});
      lifelines.far = network_joiner_->lifelines();
    }
    const Link link(direct, network.get());
    return std::make_shared<Communicator>(Communicator::Parts{
        heritage_, link, std::move(mappings), std::move(arena), std::move(network),
        std::move(lifelines), identity_, std::move(gpu_), topology_});
  }

  int rank_;
  int size_;
  Heritage heritage_;
  bool inherited_;
  uint64_t identity_ = 0;
  size_t memory_bytes_ = 0;
  Fd own_lifeline_;
  std::vector<Profile> profiles_;
  Meeting* meeting_ = nullptr;
  Topology topology_{std::array{0}};
  bool networked_ = false;
  std::string interface_;
  std::optional<NetworkJoiner> network_joiner_;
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
    Digest job;    // The group takes its first member's,
    Address root;  // and meets there if it is on several hosts.
  };
  static const Signature kSignature("split");
  Communicator& parent = call.comm();
  Meeting::Seat seat = call.prepare([] { return Meeting::Seat(); });
  std::shared_ptr<Fd> listener;
  const Wish own = call.prepare([&] {
    Wish wish{color, key, random_digest(), {}};
    if (parent.network() != nullptr && color >= 0) {
      listener = std::make_shared<Fd>(TcpSocket::open_port(parent.heritage().address.with_port(0)));
      wish.root = Address::of_socket(listener->get());
    }
    return wish;
  });
  const std::vector<Wish> wishes = call.all_gather(kSignature, own);

  std::shared_ptr<Communicator> part;
  call.wait_elsewhere([&](const Patience& patience) {
    if (color < 0) return;
    std::vector<int> members;
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (wishes[rank].color == color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
    const Wish& first = wishes[members[0]];
    Invitation invitation{
        static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin()),
        static_cast<int>(members.size()), first.job};
    if (!std::ranges::all_of(members, [&](int rank) { return parent.link().maps(rank); })) {
      // The wishes have crossed the network in the clear.
      const std::string job(first.job.begin(), first.job.end());
      invitation.root = {first.root, derive(parent.heritage().session, job),
                         invitation.rank == 0 ? listener : nullptr};
    }
    listener.reset();
    Meeting meeting(invitation, patience, std::move(seat), members);
    part = Joiner(invitation, parent.heritage(), true).meet(meeting, std::nullopt);
  });
  return part;
}

}  // namespace tilewire
