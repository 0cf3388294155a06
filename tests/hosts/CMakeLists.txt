# Jobs on several hosts: see support/hosts.hpp.

tilewire_add_tests(hosts_test window_test.cpp)
