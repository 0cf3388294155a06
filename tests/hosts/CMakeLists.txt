# Jobs on several hosts: see support/hosts.hpp.

tilewire_add_tests(hosts_test failure_test.cpp join_test.cpp receiver_test.cpp window_test.cpp)
target_include_directories(hosts_test PRIVATE ${PROJECT_SOURCE_DIR}/src)

# The interface's own suites, unchanged, on two hosts. Those left out need a peer's memory after it
# has closed, or a put that is done at once.
set(suites Abort.* Close.* Deferring.* Overlap.* Parts.* Signals.* Calls/JoinedWait.*
           Ranks/Split.* Ranks/Windows.* Window.*)
set(left_out *.ShowEveryRanksPutsAfterABarrier/* Window.IsRecycled* Window.IsNotRecycledUnder*)
list(JOIN left_out : left_out)
foreach(suite IN LISTS suites)
  string(REGEX REPLACE "^.*/|\\..*" "" name ${suite})
  add_test(NAME OnHosts.${name} COMMAND api_test --gtest_filter=${suite}-${left_out})
  set_tests_properties(OnHosts.${name} PROPERTIES
    LABELS cpu ENVIRONMENT "TILEWIRE_TEST_HOSTS=1;TILEWIRE_TEST_LOOPBACK=1"
    FAIL_REGULAR_EXPRESSION "Running 0 tests")
endforeach()
