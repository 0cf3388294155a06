# Each test runs in a quick form, or with TILEWIRE_TEST_FULL=1 in its environment in a long one.

find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include(GoogleTest)

add_subdirectory(support)
add_subdirectory(api)
add_subdirectory(copy)
add_subdirectory(cuda)
add_subdirectory(fake_cuda)
if(TARGET tilewire_ucx)
  add_subdirectory(hosts)
endif()
add_subdirectory(install)
add_subdirectory(kernels)
add_subdirectory(models)
add_subdirectory(sim)
add_subdirectory(stream)
