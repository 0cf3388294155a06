# Against an installed tilewire:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 4.4)
project(tilewire_examples LANGUAGES C CXX)

if(NOT TARGET tilewire::tilewire)
  find_package(tilewire 0.1 REQUIRED)
endif()

add_executable(dispatch_combine dispatch_combine.c)
target_link_libraries(dispatch_combine PRIVATE tilewire::tilewire)

add_executable(ring ring.cpp)
target_compile_features(ring PRIVATE cxx_std_23)
target_link_libraries(ring PRIVATE tilewire::tilewire)

add_executable(all_reduce all_reduce.cpp)
target_compile_features(all_reduce PRIVATE cxx_std_23)
target_link_libraries(all_reduce PRIVATE tilewire::tilewire)

add_executable(notify notify.c)
target_link_libraries(notify PRIVATE tilewire::tilewire)

add_executable(deferred_copy deferred_copy.cpp)
target_compile_features(deferred_copy PRIVATE cxx_std_23)
target_link_libraries(deferred_copy PRIVATE tilewire::tilewire)
