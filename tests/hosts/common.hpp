#pragma once

#include "support/support.hpp"

namespace tilewire::test {

inline Hosts two_hosts() { return Hosts::blocks({1, 1}); }

inline void run_on(const Hosts& hosts, JobOptions options, const Job::Body& body) {
  options.hosts = hosts;
  run_ranks(hosts.ranks(), options, body);
}
inline void run_on(const Hosts& hosts, const Job::Body& body) { run_on(hosts, {}, body); }

}  // namespace tilewire::test
