# Tests from inside: the kernels on scheduled cores, and the parts below the C interface.

tilewire_add_tests(kernels_test
  arena_test.cpp
  budget_test.cpp
  instruction_set_test.cpp
  meeting_test.cpp
  packed_test.cpp
  stepping_test.cpp)
target_link_libraries(kernels_test PRIVATE tilewire_internal)
