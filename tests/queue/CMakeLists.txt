tilewire_add_tests(queue_test queue_test.cpp)

# From inside.
tilewire_add_tests(queue_engines_test engines_test.cpp)
target_link_libraries(queue_engines_test PRIVATE tilewire_internal)
