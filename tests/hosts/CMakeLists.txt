# Jobs on several hosts: see support/hosts.hpp.

tilewire_add_tests(hosts_test failure_test.cpp join_test.cpp receiver_test.cpp window_test.cpp)
target_include_directories(hosts_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
