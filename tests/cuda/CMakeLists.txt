# Tests on a real GPU, which skip where there is none. A job pays for a CUDA context, so each test
# plays many rounds in few jobs.

if(NOT TARGET tilewire_cuda)
  return()
endif()

# One architecture will do: other GPUs compile its PTX.
tilewire_nvcc(user_kernels.o user_kernels.cu ARCHITECTURES 80 FLAGS -c -Xcompiler -fPIC -I${PROJECT_SOURCE_DIR}/examples)

tilewire_add_tests(cuda_test LABEL cuda
  exchange.cpp gpu.cpp graph.cpp jobs.cpp mirror.cpp
  arguments_test.cpp combine_test.cpp communicator_test.cpp failure_test.cpp floats_test.cpp
  graph_test.cpp memory_test.cpp routing_test.cpp sanitized_test.cpp stream_test.cpp
  window_test.cpp ${CMAKE_CURRENT_BINARY_DIR}/user_kernels.o)
target_link_libraries(cuda_test PRIVATE CUDA::cudart_static)
