# The CUDA back end: a module that links NVIDIA's driver and carries the kernels.

set(TILEWIRE_CUDA_ARCHITECTURES "80;90;100" CACHE STRING "GPUs to compile the kernels for")
set(TILEWIRE_NVCC_FLAGS "" CACHE STRING "Further flags for nvcc")

# Later GPUs compile the first one's PTX when they load it.
list(GET TILEWIRE_CUDA_ARCHITECTURES 0 oldest)
set(flags -std=c++17 -lineinfo -gencode arch=compute_${oldest},code=compute_${oldest}
          -Xptxas -warn-spills ${TILEWIRE_NVCC_FLAGS})
foreach(architecture ${TILEWIRE_CUDA_ARCHITECTURES})
  list(APPEND flags -gencode arch=compute_${architecture},code=sm_${architecture})
endforeach()
if(TILEWIRE_WERROR)
  list(APPEND flags -Werror all-warnings -Xptxas --warning-as-error)
endif()

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(
  OUTPUT ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${flags} -fatbin -I${PROJECT_SOURCE_DIR}/include
          -I${PROJECT_SOURCE_DIR}/src -MD -MF ${fatbin}.d ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
          -o ${fatbin}
  DEPENDS kernels.cu
  DEPFILE ${fatbin}.d
  COMMENT "Compiling the GPU kernels")

add_library(tilewire_cuda MODULE card.cpp driver.cpp ${fatbin})
target_include_directories(tilewire_cuda PRIVATE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilewire_cuda PRIVATE fmt::fmt-header-only CUDA::cuda_driver)
set_source_files_properties(driver.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEWIRE_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin})
# A search path would lead to the toolkit's stub of the driver.
set_target_properties(tilewire_cuda PROPERTIES OUTPUT_NAME tilewire-cuda SKIP_BUILD_RPATH ON)
add_dependencies(tilewire tilewire_cuda)
