if(NOT TARGET tilewire_harness)
  message(FATAL_ERROR "TILEWIRE_BENCH needs TILEWIRE_CLI, which holds the measuring harness.")
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(FATAL_ERROR "The comparison needs MPI. On Debian or Ubuntu:\n"
                      "  sudo apt-get install libopenmpi-dev openmpi-bin\n")
endif()

add_executable(tilewire_bench_mpi link_report.cpp main.cpp mpi_contender.cpp report.cpp)
target_link_libraries(tilewire_bench_mpi PRIVATE tilewire_harness CLI11::CLI11 MPI::MPI_CXX)

find_package(OpenMP QUIET COMPONENTS CXX)
find_package(TBB CONFIG QUIET)
if(NOT OpenMP_CXX_FOUND OR NOT TBB_FOUND)
  message(FATAL_ERROR "The comparison needs OpenMP and oneTBB. On Debian or Ubuntu:\n"
                      "  sudo apt-get install libtbb-dev\n")
endif()

add_executable(tilewire_bench_tasks tasks/main.cpp tasks/openmp.cpp tasks/tbb.cpp)
target_link_libraries(tilewire_bench_tasks PRIVATE tilewire_harness OpenMP::OpenMP_CXX TBB::tbb)
# clang-tidy has no omp.h of its own.
find_path(OMP_INCLUDE_DIR omp.h HINTS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} REQUIRED)
set_source_files_properties(tasks/openmp.cpp PROPERTIES
  COMPILE_OPTIONS "-idirafter;${OMP_INCLUDE_DIR}")
