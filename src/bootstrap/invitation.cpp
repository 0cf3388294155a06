#include "bootstrap/invitation.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/machine.hpp"
#include "base/text.hpp"
#include "bootstrap/socket.hpp"
#include "bootstrap/tcp.hpp"

namespace tilewire {
namespace {

constexpr uint64_t kIdMagic = 0x65'72'69'77'65'6c'69'74;  // "tilewire"

constexpr const char* kSetRoot = "set TILEWIRE_ROOT to rank 0's host and a free port, as host:port";
constexpr const char* kSetToken = "set TILEWIRE_TOKEN to the same secret text on every rank";

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_size;          // the ranks on this host, where the launcher says
  std::array<const char*, 3> job;  // together, unique among the jobs of a host
  const char* required = nullptr;  // also set, or `rank` and `size` are another launcher's
};

// Innermost first: launchers nest, and their variables are inherited.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"tilewire", "TILEWIRE_RANK", "TILEWIRE_SIZE", nullptr, {}},
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    {"Open MPI",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2"}},
    {"Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {}, "MPI_LOCALNRANKS"},
    {"Slurm",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_STEP_TASKS_PER_NODE",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
});

const Launcher* find_launcher() {
  const auto is_set = [](const char* name) { return !environment(name).empty(); };
  const auto* found = std::ranges::find_if(kLaunchers, [&](const Launcher& launcher) {
    // Container platforms set RANK=0 and WORLD_SIZE=1 for whatever runs, mpirun and srun included.
    if (launcher.size == std::string_view("WORLD_SIZE") && environment(launcher.size) == "1" &&
        !is_set("TORCHELASTIC_RUN_ID")) {
      return false;
    }
    return is_set(launcher.rank) && is_set(launcher.size) &&
           (launcher.required == nullptr || is_set(launcher.required));
  });
  return found == kLaunchers.end() ? nullptr : found;
}

int number_from(const char* name) {
  const auto number = parse_number<int>(environment(name));
  if (!number) reject("{} is \"{}\", which is not a whole number", name, environment(name));
  return *number;
}

// Hydra names no job, but a host's ranks all talk to one proxy process, which also starts them.
pid_t hydra_proxy() {
  ucred proxy{.pid = getppid(), .uid = 0, .gid = 0};
  socklen_t length = sizeof(proxy);
  getsockopt(parse_number<int>(environment("PMI_FD")).value_or(-1), SOL_SOCKET, SO_PEERCRED, &proxy,
             &length);
  return proxy.pid;
}

std::string job_name(const Launcher& launcher, const Settings& settings) {
  std::string name = settings.root + settings.token;
  for (const char* variable : launcher.job) {
    if (variable != nullptr && !environment(variable).empty()) {
      name += fmt::format(" {}={}", variable, environment(variable));
    }
  }
  if (launcher.name == std::string_view("Hydra")) name += fmt::format(" {}", hydra_proxy());
  return name;
}

void check_place(int rank, int size, const char* rank_name = "rank",
                 const char* size_name = "size") {
  if (size < 1 || size > kMaxRanks)
    reject("{} is {}, but must be 1 to {}", size_name, size, kMaxRanks);
  if (rank < 0 || rank >= size) {
    reject("{} is {}, but {} is {}, so the ranks run from 0 to {}", rank_name, rank, size_name,
           size, size - 1);
  }
}

// Nothing else that names a job is both secret and equal on all hosts.
std::optional<Invitation::Root> root_for(const Launcher& launcher, int size,
                                         const Settings& settings) {
  const std::string_view here = launcher.local_size ? environment(launcher.local_size) : "";
  const bool one_host = size == 1 || parse_number<int>(here) == size;
  if (!settings.root.empty() && !settings.token.empty() && size > 1) {
    return {{Address::of_root(settings.root, settings.interface), digest(settings.token)}};
  }
  if (one_host || (here.empty() && settings.root.empty())) return std::nullopt;
  if (here.empty())
    reject("TILEWIRE_ROOT is set, but not the token that admits ranks; {}", kSetToken);
  const bool neither = settings.root.empty() && settings.token.empty();
  reject("{} started {} ranks on several hosts ({} is {}); {}{}{}", launcher.name, size,
         launcher.local_size, here, settings.root.empty() ? kSetRoot : "", neither ? ", and " : "",
         settings.token.empty() ? kSetToken : "");
}

// Rank 0 takes any free port, and a second all-gather says which.
Invitation::Root agree_on_root(const Invitation::AllGather& all_gather, int rank, int size,
                               const Digest& secret, const Settings& settings) {
  struct News {
    Address address;
    tw_status status = TW_OK;
    FixedText<256> failure;
  };
  News own;
  std::shared_ptr<Fd> listener;
  try {
    if (rank == 0) {
      const Address address = settings.root.empty() || !settings.interface.empty()
                                  ? Address::outward(settings.interface)
                                  : Address::of_root(settings.root, {}).with_port(0);
      listener = std::make_shared<Fd>(TcpSocket::open_port(address));
      own.address = Address::of_socket(listener->get());
    }
  } catch (const Failure& failure) {
    own.status = failure.status();
    own.failure = failure.what();
  }
  std::vector<News> all(size);
  all_gather(&own, all.data(), sizeof(own));
  if (all[0].status != TW_OK) fail(all[0].status, "rank 0: {}", all[0].failure.view());
  return {all[0].address, secret, listener};
}

}  // namespace

UniqueId UniqueId::create() { return {kIdMagic, machine::host_id(), random_digest()}; }

void excuse_to_launcher(const Settings& settings) {
  if (settings.notify.empty() || !settings.rank) return;
  send_datagram(settings.notify, std::to_string(*settings.rank));
}

const char* launcher_name() {
  const Launcher* launcher = find_launcher();
  return launcher == nullptr ? "none" : launcher->name;
}

Invitation Invitation::from_launcher(const Settings& settings) {
  if (settings.rank.has_value() != settings.size.has_value()) {
    throw settings.fault.value_or(
        Failure(TW_INVALID_ARGUMENT,
                "only one of TILEWIRE_RANK and TILEWIRE_SIZE is set; set both or neither"));
  }
  const Launcher* launcher = find_launcher();
  if (launcher == nullptr) return {};
  const int rank = number_from(launcher->rank);
  const int size = number_from(launcher->size);
  check_place(rank, size, launcher->rank, launcher->size);
  auto root = root_for(*launcher, size, settings);
  const std::string name = job_name(*launcher, settings);
  if (name.empty() && size > 1) {
    reject(
        "{} and {} are set, but nothing names the job; set TILEWIRE_TOKEN to the same text on "
        "every rank",
        launcher->rank, launcher->size);
  }
  return {rank, size, digest(name), std::move(root)};
}

Invitation Invitation::from_id(const UniqueId& id, int rank, int size, const Settings& settings) {
  check_place(rank, size);
  if (id.magic != kIdMagic) reject("the unique id is not one that tilewire made");
  if (!settings.root.empty() && size > 1) {
    const Address address = Address::of_root(settings.root, settings.interface);
    return {rank, size, id.job, Root{address, derive(id.job, settings.token)}};
  }
  if (id.host != machine::host_id() && size > 1) {
    reject("the unique id comes from another host or network namespace; {}", kSetRoot);
  }
  return {rank, size, id.job};
}

Invitation Invitation::from_all_gather(const AllGather& all_gather, int rank, int size,
                                       const Settings& settings) {
  check_place(rank, size);
  const UniqueId own = UniqueId::create();
  std::vector<UniqueId> ids(size);
  all_gather(&own, ids.data(), sizeof(own));
  if (ids[rank].job != own.job ||
      std::ranges::any_of(ids, [](const UniqueId& id) { return id.magic != kIdMagic; })) {
    reject("the all-gather did not return every rank's bytes in rank order");
  }
  const Digest& job = ids[0].job;
  if (std::ranges::count(ids, own.host, &UniqueId::host) == size) return {rank, size, job};
  return {rank, size, job,
          agree_on_root(all_gather, rank, size, derive(job, settings.token), settings)};
}

}  // namespace tilewire
