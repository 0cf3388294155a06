// How ranks on several hosts find each other, whom they keep out, and what they leave alone.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <set>
#include <thread>

#include "hosts/common.hpp"

namespace tilewire::test {
namespace {

using Variables = std::map<std::string, std::string>;

void expect_joined(const Comm& comm, const Hosts& hosts, int rank) {
  const tw_comm_info info = comm.info();
  EXPECT_EQ(info.rank, rank);
  EXPECT_EQ(info.hosts, hosts.count());
  EXPECT_EQ(info.host, hosts.of_rank[rank]);
  EXPECT_EQ(std::string_view(info.transport).substr(0, 3), hosts.count() == 1 ? "shm" : "ucx");
  expect_usable(comm);
}

void set_all(const Variables& variables) {
  for (const auto& [name, value] : variables) set_variable(name, value);
}

void place_by_hand(const Rank& self, const std::string& token = "secret") {
  set_all({{"TILEWIRE_RANK", std::to_string(self.rank)},
           {"TILEWIRE_SIZE", std::to_string(self.size)},
           {"TILEWIRE_TOKEN", token}});
}

// What each launcher sets for 2 hosts of 2 ranks. Some of it differs by host.
std::vector<Variables> launchers(int rank_number) {
  const std::string rank = std::to_string(rank_number);
  return {{{"RANK", rank}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}},
          {{"OMPI_COMM_WORLD_RANK", rank},
           {"OMPI_COMM_WORLD_SIZE", "4"},
           {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
           {"PMIX_SERVER_URI2", std::to_string(rank_number / 2)}},
          {{"PMI_RANK", rank}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}},
          {{"SLURM_PROCID", rank},
           {"SLURM_STEP_NUM_TASKS", "4"},
           {"SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
           {"SLURM_JOB_ID", "5"}}};
}

TEST(FarJoin, WorksByHandAndByUniqueIdInAnyOrderAndAgain) {
  for (const Hosts& hosts : {Hosts::blocks({1, 2, 3}), Hosts::interleaved(2, 8)}) {
    run_on(hosts, {.join = false}, [&](Rank& self) {
      std::this_thread::sleep_for(10ms * (self.size - self.rank));
      const Comm first = self.join_another();
      place_by_hand(self);
      for (int again = 0; again < 2; ++again) expect_joined(init(), hosts, self.rank);
      expect_joined(first, hosts, self.rank);
    });
  }
}

TEST(FarJoin, WorksUnderEachLauncherAndSaysWhatIsMissing) {
  const Hosts hosts = Hosts::blocks({2, 2});
  run_on(hosts, {.join = false}, [&](Rank& self) {
    const std::string root = std::getenv("TILEWIRE_ROOT");  // NOLINT(concurrency-mt-unsafe)
    for (const Variables& launcher : launchers(self.rank)) {
      set_all(launcher);
      set_all({{"TILEWIRE_ROOT", ""}, {"TILEWIRE_TOKEN", ""}});
      EXPECT_FAILS(init(), TW_INVALID_ARGUMENT, "several hosts", "TILEWIRE_ROOT", "TILEWIRE_TOKEN");
      set_variable("TILEWIRE_ROOT", root);
      EXPECT_FAILS(init(), TW_INVALID_ARGUMENT, "TILEWIRE_TOKEN");
      set_variable("TILEWIRE_TOKEN", "secret");
      expect_joined(init(), hosts, self.rank);
      for (const auto& [name, value] : launcher) set_variable(name, "");
    }
  });
}

TEST(FarJoin, NeedsNoSettingWithTheCallersAllGather) {
  using Board = std::array<std::array<std::byte, 4096>, 3>;
  const Shared<Board> board;
  const Hosts hosts = Hosts::blocks({1, 2});
  run_on(hosts, {.join = false}, [&](Rank& self) {
    set_variable("TILEWIRE_ROOT", "");
    std::pair<Rank&, Board&> context{self, *board};
    auto options = sized<tw_init_options>();
    options.rank = self.rank;
    options.size = self.size;
    options.all_gather_context = &context;
    options.all_gather = [](void* untyped, const void* sent, void* received, size_t bytes) {
      auto& [me, notes] = *static_cast<decltype(context)*>(untyped);
      std::memcpy(notes[me.rank].data(), sent, bytes);
      me.meet();
      for (int rank = 0; rank < me.size; ++rank) {
        std::memcpy(static_cast<std::byte*>(received) + rank * bytes, notes[rank].data(), bytes);
      }
      me.meet();
      return 0;
    };
    expect_joined(init(options), hosts, self.rank);
    if (self.rank == 0) set_variable("TILEWIRE_INTERFACE", "nosuch0");
    EXPECT_FAILS(init(options), TW_INVALID_ARGUMENT, "rank 0", "nosuch0");
  });
}

TEST(FarJoin, MakesEachRankAHostIfTheTransportIsUcxEvenAmongThreads) {
  for (const bool threads : {false, true}) {
    run_ranks(3, {.threads = threads, .environment = {{"TILEWIRE_TRANSPORT", "ucx"}}},
              [](Rank& self) {
                expect_joined(self.comm, Hosts::blocks({1, 1, 1}), self.rank);
                expect_usable(self.comm.split(self.rank % 2));
              });
  }
}

TEST(FarJoin, UsesOnlySharedMemoryIfAllWhoMeetAtTheRootShareAHost) {
  const Hosts one = Hosts::blocks({3});
  for (const char* device : {"cpu", "sim"}) {
    run_on(one, {.environment = {{"TILEWIRE_DEVICE", device}}},
           [&](Rank& self) { expect_joined(self.comm, one, self.rank); });
  }
}

TEST(FarJoin, SplitsIntoGroupsThatUseTheNetworkOnlyIfTheyMust) {
  run_on(Hosts::blocks({2, 2}), [](Rank& self) {
    const Comm near = self.comm.split(self.rank / 2);
    const Comm reversed = self.comm.split(0, -self.rank);
    self.comm.close();
    const Comm far = reversed.split(self.rank % 2, self.rank);
    expect_joined(near, Hosts::blocks({2}), self.rank % 2);
    expect_joined(reversed, Hosts::blocks({2, 2}), 3 - self.rank);
    expect_joined(far, two_hosts(), self.rank / 2);
  });
}

TEST(BadFarJoin, OneRanksSettingFailsAllWithItsCause) {
  run_on(Hosts::blocks({2, 2}), {.join = false}, [](Rank& self) {
    const auto expect = [&](int culprit, const Variables& setting, tw_status status,
                            const std::string& cause) {
      const bool mine = culprit < 0 || culprit == self.rank;
      if (mine) set_all(setting);
      const auto start = Clock::now();
      EXPECT_FAILS(self.join_another(), status, cause);
      EXPECT_LT(ms_since(start), allowance_ms(500));
      for (const auto& [name, value] : setting) set_variable(name, "");
      self.meet();
    };
    expect(3, {{"TILEWIRE_INTERFACE", "nosuch0"}}, TW_INVALID_ARGUMENT, "rank 3: TILEWIRE_INTERF");
    expect(2, {{"TILEWIRE_LOG", "loud"}}, TW_INVALID_ARGUMENT, "rank 2: TILEWIRE_LOG");
    expect(1, {{"TILEWIRE_MEMORY_LIMIT", "1"}}, TW_OUT_OF_MEMORY, "TILEWIRE_MEMORY_LIMIT");
    expect(-1, {{"TILEWIRE_TRANSPORT", self.rank == 1 ? "shm" : "ucx"}}, TW_MISMATCH, "disagree");
    expect(-1, {{"TILEWIRE_DEVICE", "sim"}, {"TILEWIRE_TRANSPORT", "ucx"}}, TW_UNSUPPORTED, "sim");
    if (has_namespaces()) {
      expect(1, {{"TILEWIRE_TRANSPORT", "shm"}}, TW_UNSUPPORTED, "different hosts");
      expect(2, {{"TILEWIRE_INTERFACE", "lo"}}, TW_SYSTEM_ERROR, "TILEWIRE_INTERFACE");
    }
    expect_usable(self.join_another());
  });
}

TEST(BadFarJoin, ARootThatIsWrongOrAbsentIsNamed) {
  run_on(two_hosts(), {.join = false}, [](Rank& self) {
    const std::string root = std::getenv("TILEWIRE_ROOT");  // NOLINT(concurrency-mt-unsafe)
    place_by_hand(self);
    if (self.rank == 0) return;
    EXPECT_FAILS(init(100ms), TW_TIMEOUT, "rank 0", root, "refused");
    if (has_namespaces()) {
      EXPECT_FAILS(init(self.ids[0], 0, 2), TW_INVALID_ARGUMENT, root, "not this host's");
    }
    for (const char* malformed : {"localhost", ":1", "localhost:0", "localhost:65536"}) {
      set_variable("TILEWIRE_ROOT", malformed);
      EXPECT_FAILS(init(), TW_INVALID_ARGUMENT, "TILEWIRE_ROOT", "host:port");
    }
    set_all({{"TILEWIRE_ROOT", root}, {"TILEWIRE_TOKEN", ""}});
    EXPECT_FAILS(init(), TW_INVALID_ARGUMENT, "TILEWIRE_TOKEN");
  });
}

// A connection to the port of this job's own rank 0, once that listens.
int call_root() {
  const std::string root = std::getenv("TILEWIRE_ROOT");  // NOLINT(concurrency-mt-unsafe)
  const size_t colon = root.find(':');
  sockaddr_in address{AF_INET, htons(std::stoi(root.substr(colon + 1))), {}, {}};
  inet_pton(AF_INET, root.substr(0, colon).c_str(), &address.sin_addr);
  for (;; std::this_thread::sleep_for(1ms)) {
    const int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
    if (connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0) return fd;
    close(fd);
  }
}

TEST(Strays, AndAWrongTokenAreTurnedAwayAndTheJobGoesOn) {
  run_on(two_hosts(), {.join = false}, [](Rank& self) {
    if (self.rank == 1) {
      for (int idle = 0; idle < 300; ++idle) call_root();
      close(call_root());
      for (const size_t bytes : {size_t{1}, size_t{24}, size_t{28}, 64 * kKiB}) {
        for (const std::string_view start : {"", "tilwire?"}) {  // The second begins a greeting.
          auto garbage = pattern(bytes, bytes);
          std::memcpy(garbage.data(), start.data(), std::min(start.size(), bytes));
          send(call_root(), garbage.data(), bytes, MSG_NOSIGNAL);
        }
      }
      place_by_hand(self, "guess");
      EXPECT_FAILS(init(), TW_MISMATCH, "TILEWIRE_TOKEN");
    }
    place_by_hand(self);
    expect_joined(init(), two_hosts(), self.rank);
  });
}

// The addresses of this process's listening TCP sockets.
std::set<std::string> listening() {
  std::set<std::string> hosts;
  for (const std::string& name : list_directory("/proc/self/fd")) {
    const int fd = std::stoi(name);
    int listens = 0;
    socklen_t length = sizeof(listens);
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0) continue;
    sockaddr_in address{};
    length = sizeof(address);
    getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length);
    std::array<char, INET_ADDRSTRLEN> text{"IPv6"};
    if (address.sin_family == AF_INET) {
      inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size());
    }
    if (address.sin_family != AF_UNIX) hosts.insert(text.data());
  }
  return hosts;
}

TEST(GoodGuest, ListensOnlyOnTheJobsInterfaceAndLeavesNothingOpen) {
  run_on(two_hosts(), {.join = false, .environment = {{"UCX_NET_DEVICES", "all"}}}, [](Rank& self) {
    const auto descriptors = list_directory("/proc/self/fd");
    Comm comm = self.join_another();
    EXPECT_EQ(listening(),
              std::set{has_namespaces() ? fmt::format("10.77.0.{}", self.rank + 1) : "127.0.0.1"});
    comm.close();
    EXPECT_EQ(list_directory("/proc/self/fd"), descriptors);
  });
}

TEST(GoodGuest, NeitherListensNorLoadsUcxOnOneHost) {
  run_ranks(2, [](Rank& self) {
    expect_usable(self.comm.split(0));
    EXPECT_EQ(listening().size(), 0U);
    EXPECT_EQ(dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  });
}

TEST(GoodGuest, KeepsEverySignalHandlerAndTakesNoSignal) {
  run_on(two_hosts(), {.join = false}, [](Rank& self) {
    const auto handlers = [] {
      std::vector<void (*)(int)> all;
      for (int signal = 1; signal < NSIG; ++signal) {
        struct sigaction action{};
        sigaction(signal, nullptr, &action);
        all.push_back(action.sa_handler);
      }
      return std::vector(all.begin(), all.begin() + SIGSYS);  // Later ones are the C library's.
    };
    std::signal(SIGHUP, [](int /*signal*/) {});
    const auto code_of_mmap = [] {
      return std::string(static_cast<const char*>(dlsym(RTLD_DEFAULT, "mmap")), 16);
    };
    const auto before = handlers();
    const std::string code = code_of_mmap();
    const Comm comm = self.join_another();
    EXPECT_EQ(handlers(), before);
    EXPECT_EQ(code_of_mmap(), code);
    EXPECT_EQ(std::getenv("UCX_HANDLE_ERRORS"), nullptr);  // NOLINT(concurrency-mt-unsafe)

    // A thread that took it would end the process.
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &term, nullptr);
    kill(getpid(), SIGTERM);
    expect_usable(comm);
    EXPECT_EQ(sigwaitinfo(&term, nullptr), SIGTERM);
  });
}

TEST(GoodGuest, AForkedChildMayExitOrTryToJoinWithoutHarm) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer cannot start threads after such a fork";
  run_on(two_hosts(), [](Rank& self) {
    const pid_t child = must(fork(), "fork");
    if (child == 0) {
      const bool refused = failed(STATUS_OF(self.join_another()), TW_UNSUPPORTED, "forked");
      std::exit(refused ? 0 : 1);  // NOLINT(concurrency-mt-unsafe): it has one thread
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    expect_usable(self.comm);
  });
}

}  // namespace
}  // namespace tilewire::test
