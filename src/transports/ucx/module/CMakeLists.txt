# The UCX transport: a module, so that a job on one host needs no UCX.

add_library(tilewire_ucx MODULE context.cpp worker.cpp ${PROJECT_SOURCE_DIR}/src/base/error.cpp)
target_include_directories(tilewire_ucx PRIVATE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilewire_ucx PRIVATE fmt::fmt PkgConfig::ucx Threads::Threads)
target_link_options(tilewire_ucx PRIVATE LINKER:--as-needed)
set_target_properties(tilewire_ucx PROPERTIES OUTPUT_NAME tilewire-ucx)
add_dependencies(tilewire tilewire_ucx)
