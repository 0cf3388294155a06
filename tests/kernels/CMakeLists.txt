# Tests from inside: the kernels on scheduled cores, and the parts below the C interface.

tilewire_add_tests(kernels_test
  arena_test.cpp
  budget_test.cpp
  instruction_set_test.cpp
  meeting_test.cpp
  stepping_test.cpp)
target_link_libraries(kernels_test PRIVATE tilewire_internal)

# The kernel headers must stay within what a device compiler accepts.
find_program(NVCC nvcc)
if(NVCC)
  add_test(NAME Kernels.CompileWithNvcc
           COMMAND ${NVCC} -std=c++17 -arch=sm_80 -Werror all-warnings -cubin
                   -I${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}/on_device.cu
                   -o ${CMAKE_CURRENT_BINARY_DIR}/on_device.cubin)
  set_tests_properties(Kernels.CompileWithNvcc PROPERTIES LABELS cpu)
else()
  message(STATUS "No nvcc: the kernel headers are compiled for the CPU alone")
endif()
