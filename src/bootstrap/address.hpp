// IP addresses, and the network interfaces that have them.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>

namespace tilewire {

// IPv4 or IPv6, with a port. It has no pointer in it.
class Address {
 public:
  Address() = default;
  explicit Address(const sockaddr& address);

  // TILEWIRE_ROOT's. A name that only this host takes for loopback, as Debian does its own, becomes
  // outward(interface).
  static Address of_root(const std::string& root, const std::string& interface);
  static Address loopback();
  // That of `interface` (TILEWIRE_INTERFACE); with none given, of the one with the default route,
  // or else of the first that is up. Loopback is the last resort.
  static Address outward(const std::string& interface);
  // This end of a socket.
  static Address of_socket(int fd);

  [[nodiscard]] Address with_port(uint16_t port) const;
  // The interface that has it.
  [[nodiscard]] std::string interface() const;
  [[nodiscard]] std::string text() const;

  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t length() const;

 private:
  [[nodiscard]] std::string host() const;
  [[nodiscard]] bool is_loopback() const;

  sockaddr_in6 storage_{};
};

}  // namespace tilewire
