#pragma once

#include <string>

#include "stream/model.hpp"
#include "support/job.hpp"

namespace tilewire::test {

// For a job that has not joined: makes it one of several hosts that still share memory, so that
// queue pairs carry what a network would.
inline Job::Body labelled(const HostMap& hosts, const Job::Body& body) {
  return [=](Rank& self) {
    set_variable("TILEWIRE_TRANSPORT", "shm");
    set_variable("TILEWIRE_HOST", std::to_string(hosts[self.rank]));
    self.comm = init(self.ids[0], self.rank, self.size);
    body(self);
  };
}

}  // namespace tilewire::test
