#include "support/support.hpp"
namespace tilewire::test {
TEST(Smoke, All) {
  for (const Hosts& hosts :
       {Hosts::blocks({1, 1}), Hosts::blocks({4, 4}), Hosts::interleaved(3, 7)}) {
    run_ranks(hosts.ranks(), {.timeout = 5s, .deadline = 20s, .hosts = hosts}, [](Rank& self) {
      tw_window w;
      const size_t n = 5 * kMiB;
      EXPECT_OK(tw_window_create(self.comm.handle(), n, 1, &w));
      std::vector<char> a(n, self.rank + 1), b(n);
      const int peer = (self.rank + self.size / 2) % self.size;
      EXPECT_OK(tw_put(w, peer, 0, a.data(), n));
      self.comm.barrier();
      EXPECT_OK(tw_get(w, peer, 0, b.data(), n));
      EXPECT_TRUE(a == b);
      self.comm.barrier();
      tw_comm part;
      EXPECT_OK(tw_split(self.comm.handle(), self.rank % 2, 0, &part));
      EXPECT_OK(tw_barrier(part));
      fprintf(f, "%d: %f us %f GB/s\n", self.size, us, 50.0 * n / ms_since(t) / 1e6);
      fclose(f);
      }
  });
}
}
}  // namespace tilewire::test
