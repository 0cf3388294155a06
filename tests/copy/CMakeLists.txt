# With the library's objects linked in, so that a test can give a communicator a faulty engine.
tilewire_add_tests(copy_test
  copies_test.cpp fallback_test.cpp faulty_engine.cpp ring_test.cpp $<TARGET_OBJECTS:tilewire>)
target_link_libraries(copy_test PRIVATE tilewire_internal)
