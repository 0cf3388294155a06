# An object library, so that the linker keeps its main and its malloc.
add_library(tilewire_test_support OBJECT
  allocations.cpp array.cpp exchange.cpp floats.cpp hosts.cpp job.cpp main.cpp noise.cpp
  reference.cpp sim.cpp system.cpp tripwire.cpp)
target_include_directories(tilewire_test_support PUBLIC ..)
target_link_libraries(tilewire_test_support PUBLIC tilewire::tilewire GTest::gtest fmt::fmt)
target_compile_options(tilewire_test_support PRIVATE -O2 -ffp-contract=off)
if(TILEWIRE_SANITIZE)
  target_compile_definitions(tilewire_test_support PUBLIC TILEWIRE_TEST_SANITIZED)
endif()

# tilewire_add_tests(NAME [LABEL part] SOURCE...): a test program over this harness, with each test
# known to CTest.
function(tilewire_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" LABEL "")
  if(NOT arg_LABEL)
    set(arg_LABEL cpu)
  endif()
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE tilewire_test_support)
  # Tests spend their time in the harness and the library, and build several times faster this way.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${arg_LABEL})
endfunction()

tilewire_add_tests(support_test support_test.cpp)
