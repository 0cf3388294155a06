# The CUDA back end: a module that links NVIDIA's driver and carries the kernels.

tilewire_nvcc(kernels.fatbin kernels.cu ARCHITECTURES ${TILEWIRE_CUDA_ARCHITECTURES}
              FLAGS -fatbin -Xptxas -warn-spills -I${PROJECT_SOURCE_DIR}/src)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)

add_library(tilewire_cuda MODULE card.cpp driver.cpp ${fatbin})
target_include_directories(tilewire_cuda PRIVATE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilewire_cuda PRIVATE fmt::fmt CUDA::cuda_driver)
set_source_files_properties(driver.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEWIRE_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin})
# A search path would lead to the toolkit's stub of the driver.
set_target_properties(tilewire_cuda PROPERTIES OUTPUT_NAME tilewire-cuda SKIP_BUILD_RPATH ON)
add_dependencies(tilewire tilewire_cuda)
