#include "bootstrap/address.hpp"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <ranges>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/text.hpp"

namespace tilewire {
namespace {

struct Interface {
  std::string name;
  Address address;
  bool loopback;
  bool running;  // It has a carrier.
};

// One for each address of those that are up, IPv4 first.
std::vector<Interface> interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) fail_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(list, freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      const sockaddr* address = entry->ifa_addr;
      if (address == nullptr || address->sa_family != family) continue;
      if ((entry->ifa_flags & IFF_UP) == 0) continue;
      // A link-local address would need its scope, which means nothing on another host.
      if (family == AF_INET6 && reinterpret_cast<const sockaddr_in6*>(address)->sin6_scope_id != 0)
        continue;
      const std::string_view label = entry->ifa_name;  // An alias is "eth0:1".
      found.emplace_back(std::string(label.substr(0, label.find(':'))), Address(*address),
                         (entry->ifa_flags & IFF_LOOPBACK) != 0,
                         (entry->ifa_flags & IFF_RUNNING) != 0);
    }
  }
  return found;
}

std::string default_route() {
  std::ifstream routes("/proc/thread-self/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") return name;
  }
  return {};
}

}  // namespace

Address::Address(const sockaddr& address) {
  storage_.sin6_family = address.sa_family;
  std::memcpy(&storage_, &address, length());
}

Address Address::of_root(const std::string& root, const std::string& interface) {
  const size_t colon = root.rfind(':');
  const auto port = parse_number<uint16_t>(std::string_view(root).substr(colon + 1));
  if (colon == std::string::npos || colon == 0 || port.value_or(0) == 0) {
    reject("TILEWIRE_ROOT is \"{}\", but must be rank 0's host:port", root);
  }
  std::string name = root.substr(0, colon);
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &list); error != 0) {
    reject("TILEWIRE_ROOT is \"{}\", but that host cannot be found: {}", root, gai_strerror(error));
  }
  // All ranks must choose alike, whatever order their resolvers prefer.
  const addrinfo* chosen = list;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  Address address(*(chosen != nullptr ? chosen : list)->ai_addr);
  freeaddrinfo(list);
  if (address.is_loopback() && name != "localhost" && name != address.host()) {
    address = outward(interface);
  }
  return address.with_port(*port);  // NOLINT(bugprone-unchecked-optional-access): it is not 0
}

Address Address::loopback() {
  const sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  return Address(reinterpret_cast<const sockaddr&>(address));
}

Address Address::outward(const std::string& interface) {
  const std::vector<Interface> all = interfaces();
  auto found =
      std::ranges::find(all, interface.empty() ? default_route() : interface, &Interface::name);
  if (found == all.end() && !interface.empty()) {
    reject("TILEWIRE_INTERFACE is \"{}\", but those that are up and have an address are: {}",
           interface, fmt::join(all | std::views::transform(&Interface::name), ", "));
  }
  if (found == all.end()) {
    found = std::ranges::min_element(
        all, {}, [](const Interface& one) { return std::pair(one.loopback, !one.running); });
  }
  return found == all.end() ? loopback() : found->address;
}

Address Address::of_socket(int fd) {
  Address address;
  socklen_t length = sizeof(address.storage_);
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&address.storage_), &length) != 0) {
    fail_errno("find a socket's address");
  }
  return address;
}

Address Address::with_port(uint16_t port) const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  Address result = *this;
  result.storage_.sin6_port = htons(port);
  return result;
}

std::string Address::interface() const {
  // UCX passes over one with no carrier, which the kernel may take a second to see on a new one.
  constexpr int kTries = 200;
  for (int tries = 0; tries < kTries; ++tries) {
    const std::vector<Interface> all = interfaces();
    const auto found = std::ranges::find_if(all, [this](const Interface& one) {
      return is_loopback() ? one.loopback : one.address.host() == host();
    });
    if (found == all.end()) break;
    if (found->running) return found->name;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  fail(TW_SYSTEM_ERROR,
       "no interface that is in service has the address {}; set TILEWIRE_INTERFACE", host());
}

std::string Address::text() const {
  const std::string name = family() == AF_INET6 ? fmt::format("[{}]", host()) : host();
  return fmt::format("{}:{}", name, ntohs(storage_.sin6_port));
}

socklen_t Address::length() const {
  return family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), length(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

}  // namespace tilewire
