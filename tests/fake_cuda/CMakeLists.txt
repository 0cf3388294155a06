# The CUDA back end with no GPU: a strict stand-in for NVIDIA's driver runs the kernels' source.

if(NOT TARGET tilewire_cuda)
  return()
endif()

# Sanitizers cannot follow the switches between stacks.
add_library(fake_warps OBJECT warps/grid.cpp warps/kernels.cu)
set_source_files_properties(warps/kernels.cu PROPERTIES LANGUAGE CXX)
target_include_directories(fake_warps PRIVATE
  warps .. ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fake_warps PRIVATE CUDA::toolkit)
target_compile_options(fake_warps PRIVATE
  -O1 -fno-sanitize=all -fno-strict-aliasing -Wno-unknown-pragmas)

add_library(fake_cuda SHARED
  driver/contexts.cpp driver/kernels.cpp driver/memory.cpp driver/streams.cpp
  $<TARGET_OBJECTS:fake_warps>)
target_include_directories(fake_cuda PUBLIC ..
  PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fake_cuda PUBLIC CUDA::toolkit PRIVATE Threads::Threads)
target_compile_options(fake_cuda PRIVATE -O0)
# It stays out of lib/, where other programs would take it for the real one.
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} CXX_VISIBILITY_PRESET default)

tilewire_add_tests(fake_cuda_test
  gpu.cpp play.cpp
  calls_test.cpp driver_test.cpp graph_test.cpp kernels_test.cpp matrix_test.cpp start_test.cpp vectors_test.cpp)
# The module then finds it loaded, even if LD_LIBRARY_PATH leads to a real driver.
target_link_libraries(fake_cuda_test PRIVATE fake_cuda)
target_link_options(fake_cuda_test PRIVATE LINKER:--disable-new-dtags)
