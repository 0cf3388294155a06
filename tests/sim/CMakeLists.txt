tilewire_add_tests(sim_test LABEL sim
  engine_test.cpp faults_test.cpp launch_test.cpp moe_test.cpp turns_test.cpp)
