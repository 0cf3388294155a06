tilewire_add_tests(sim_test LABEL sim
  engine_test.cpp faults_test.cpp launch_test.cpp moe_test.cpp scheduler_test.cpp turns_test.cpp)

# The interface's own suites, unchanged. The others are about real time, threads or the system, or
# their ranks wait for each other outside the library.
set(suites BadArgument Combine Device Dispatch Mismatch Relay Routing Shapes Split Windows)
foreach(suite IN LISTS suites)
  add_test(NAME OnSim.${suite} COMMAND api_test --gtest_filter=*${suite}.*)
  set_tests_properties(OnSim.${suite} PROPERTIES LABELS sim ENVIRONMENT TILEWIRE_TEST_SIM=1
                                                 FAIL_REGULAR_EXPRESSION "Running 0 tests")
endforeach()
