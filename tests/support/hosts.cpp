#include "support/hosts.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "support/system.hpp"

namespace tilewire::test {
namespace {

// A descriptor that keeps a new network namespace alive.
int make_namespace() {
  int space = -1;
  std::jthread([&] {
    if (unshare(CLONE_NEWNET) == 0) space = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
  }).join();
  return must(space, "unshare");
}

// UCX finds the interfaces in /sys, which shows those of whoever mounted it.
bool move_to(int space) {
  return setns(space, CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("sysfs", "/sys", "sysfs", 0, nullptr) == 0;
}

void run_in(int space, const std::string& script) {
  const pid_t child = must(fork(), "fork");
  if (child == 0) {
    if (move_to(space)) execl("/bin/sh", "sh", "-ec", script.c_str(), nullptr);
    _exit(1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) throw std::runtime_error("this failed in a network namespace: " + script);
}

std::string address_of(int host) { return fmt::format("10.77.0.{}", host + 1); }

}  // namespace

Hosts Hosts::blocks(const std::vector<int>& sizes) {
  Hosts hosts;
  for (int host = 0; const int size : sizes)
    hosts.of_rank.insert(hosts.of_rank.end(), size, host++);
  return hosts;
}

Hosts Hosts::interleaved(int hosts, int ranks) {
  Hosts result;
  for (int rank = 0; rank < ranks; ++rank) result.of_rank.push_back(rank % hosts);
  return result;
}

int Hosts::count() const { return std::ranges::max(of_rank) + 1; }

bool has_namespaces() {
  static const bool kPossible = [] {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): tests set variables only in their children
    if (std::getenv("TILEWIRE_TEST_LOOPBACK") != nullptr) return false;
    try {
      const int space = make_namespace();
      run_in(space,
             "exec 2>&-; ip link add hub type bridge; ip link add one type veth peer name two;"
             "tc qdisc add dev one root tbf rate 1mbit burst 64kb latency 1s");
      close(space);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }();
  return kPossible;
}

Cluster::Cluster(Hosts hosts) : hosts_(std::move(hosts)) {
  if (!has_namespaces()) {
    reservation_ = must(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    const int yes = 1;
    must(setsockopt(reservation_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)), "setsockopt");
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t length = sizeof(address);
    must(bind(reservation_, reinterpret_cast<sockaddr*>(&address), length), "bind");
    must(getsockname(reservation_, reinterpret_cast<sockaddr*>(&address), &length), "getsockname");
    root_ = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
    return;
  }
  root_ = address_of(hosts_.of_rank[0]) + ":7000";
  switch_ = make_namespace();
  std::string wiring = "link add hub up type bridge\n";
  for (int host = 0; host < hosts_.count(); ++host) {
    wiring +=
        fmt::format("link add port{} up master hub type veth peer name eth0 netns /proc/{}/fd/{}\n",
                    host, getpid(), spaces_.emplace_back(make_namespace()));
  }
  run_in(switch_, fmt::format("echo '{}' | ip -batch -", wiring));
  for (int host = 0; host < hosts_.count(); ++host) {
    std::string script = fmt::format(
        "echo 'link set lo up\naddress add {}/24 dev eth0\nlink set eth0 up' | ip -batch -;",
        address_of(host));
    if (hosts_.mbit_per_s != 0) {
      script += fmt::format("tc qdisc add dev eth0 root tbf rate {}mbit burst 256kb latency 500ms;",
                            hosts_.mbit_per_s);
    }
    // The kernel may take a second to notice the carrier, unless it is asked about the link.
    run_in(spaces_[host], script + "until ip link show eth0 | grep -q 'state UP'; do :; done");
  }
  std::string ports;
  for (int host = 0; host < hosts_.count(); ++host)
    ports += fmt::format("link show port{}\n", host);
  run_in(switch_, fmt::format("echo '{}link show hub' | ip -batch - >/dev/null", ports));
}

Cluster::~Cluster() {
  for (const int space : spaces_) close(space);
  if (switch_ >= 0) close(switch_);
  if (reservation_ >= 0) close(reservation_);
}

void Cluster::enter(int rank) const {
  const int host = hosts_.of_rank.at(rank);
  set_variable("TILEWIRE_ROOT", root_);
  if (spaces_.empty()) {
    set_variable("TILEWIRE_HOST", std::to_string(host));
  } else {
    must(move_to(spaces_[host]) ? 0 : -1, "setns");
  }
}

void Cluster::unplug(int host) const {
  run_in(switch_, fmt::format("ip link set port{} nomaster", host));
}

}  // namespace tilewire::test
