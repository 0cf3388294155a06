tilewire_add_tests(api_test
  arguments_test.cpp combine_test.cpp deadline_test.cpp determinism_test.cpp failure_test.cpp
  floats_test.cpp handles_test.cpp host_test.cpp join_test.cpp large_batch_test.cpp memory_test.cpp
  property_test.cpp relay_test.cpp routing_test.cpp rows_test.cpp split_test.cpp traffic_test.cpp
  window_test.cpp deferral_test.cpp tasks_test.cpp)
target_link_libraries(api_test PRIVATE rapidcheck)

tilewire_add_tests(halves_test halves_test.cpp origins_test.cpp)
