# Finds the CUDA toolkit, which is optional. Only nvcc is run, so CMake's CUDA language stays off.

set(TILEWIRE_CUDA_ARCHITECTURES "80;90;100" CACHE STRING "GPUs to compile the kernels for")

if(TILEWIRE_CUDA)
  find_package(CUDAToolkit 13 QUIET)
endif()
if(CUDAToolkit_FOUND)
  # nvcc refuses a host compiler that is newer than itself.
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -E -x cu /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(refused)
    message(WARNING "The CUDA back end is left out, because nvcc does not work. Set NVCC_CCBIN to "
                    "a compiler that it supports.\n${complaint}")
    set(CUDAToolkit_FOUND FALSE)
  endif()
endif()

# tilewire_nvcc(OUTPUT SOURCE ARCHITECTURES ... FLAGS ...), in the current directories.
function(tilewire_nvcc output source)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "ARCHITECTURES;FLAGS")
  # Later GPUs compile the first one's PTX when they load it.
  list(GET arg_ARCHITECTURES 0 first)
  set(flags -std=c++17 -gencode arch=compute_${first},code=compute_${first} ${arg_FLAGS})
  foreach(architecture ${arg_ARCHITECTURES})
    list(APPEND flags -gencode arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  if(TILEWIRE_WERROR)
    list(APPEND flags -Werror all-warnings)
  endif()
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  add_custom_command(
    OUTPUT ${path}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${flags} -I${PROJECT_SOURCE_DIR}/include
            -MD -MF ${path}.d ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${path}
    DEPENDS ${source}
    DEPFILE ${path}.d
    COMMENT "Compiling ${source} with nvcc")
endfunction()
