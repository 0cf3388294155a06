// Several hosts on this machine: network namespaces on a bridge, which vanish with their users.
// Where those cannot be made, the ranks get labels, and reach each other over loopback.
#pragma once

#include <string>
#include <vector>

namespace tilewire::test {

struct Hosts {
  // Each host's ranks follow those of the one before: blocks({1, 2, 3}).
  static Hosts blocks(const std::vector<int>& sizes);
  // Rank r is on host r mod `hosts`.
  static Hosts interleaved(int hosts, int ranks);

  [[nodiscard]] int ranks() const { return static_cast<int>(of_rank.size()); }
  [[nodiscard]] int count() const;

  std::vector<int> of_rank{};
  int mbit_per_s = 0;  // What each host may send, between namespaces; 0 is no limit.
};

// False also if TILEWIRE_TEST_LOOPBACK is set.
bool has_namespaces();

class Cluster {
 public:
  explicit Cluster(Hosts hosts);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // Moves this process, which has one thread, to `rank`'s host, and sets TILEWIRE_ROOT.
  void enter(int rank) const;

  // With namespaces only: nothing reaches `host` or leaves it any more.
  void unplug(int host) const;

 private:
  Hosts hosts_;
  int switch_ = -1;          // the bridge's namespace
  std::vector<int> spaces_;  // by host
  int reservation_ = -1;     // On loopback, a socket that keeps the root's port from others.
  std::string root_;
};

}  // namespace tilewire::test
