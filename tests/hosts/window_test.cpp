// One-sided calls, copies and users' kernels between hosts.
#include <thread>

#include "sim/script.hpp"
#include "support/allocations.hpp"
#include "support/support.hpp"
#include "tilewire/kernels/queue_pair.hpp"

namespace tilewire::test {
namespace {

void run_on(const Hosts& hosts, const Job::Body& body) {
  run_ranks(hosts.ranks(), {.hosts = hosts}, body);
}

const Hosts kPair = Hosts::blocks({1, 1});

TEST(FarWindow, CarriesAnyLengthBothWaysBetweenAllPairs) {
  for (const Hosts& hosts : {Hosts::blocks({1, 2, 3}), Hosts::interleaved(2, 4)}) {
    run_on(hosts, [&](Rank& self) {
      constexpr size_t kLane = 3 * kMiB;
      const Window window = self.comm.window(self.size * kLane);
      for (const size_t bytes : {size_t{1}, 9 * kKiB + 3, 256 * kKiB, kLane - 7}) {
        for (int peer = 0; peer < self.size; ++peer) {
          const auto block = pattern(noise(bytes, self.rank, peer), bytes);
          window.put_signal(peer, self.rank * kLane + 7, block.data(), bytes);
        }
        self.comm.barrier();
        const int next = (self.rank + 1) % self.size;
        std::vector<std::byte> read(bytes);
        for (int source = 0; source < self.size; ++source) {
          const size_t offset = source * kLane + 7;
          EXPECT_TRUE(
              has_pattern(window.data<char>() + offset, noise(bytes, source, self.rank), bytes));
          window.get(next, offset, read.data(), bytes);
          EXPECT_TRUE(has_pattern(read.data(), noise(bytes, source, next), bytes));
        }
        self.comm.barrier();
      }
    });
  }
}

}  // namespace
}  // namespace tilewire::test
