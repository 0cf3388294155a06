# The measuring harness, shared by `tilewire bench` and by the comparison in bench/.
add_library(tilewire_harness STATIC
  harness/contender.cpp
  harness/measure.cpp
  harness/request.cpp
  harness/routing.cpp
  harness/routing_file.cpp
  harness/table.cpp
  harness/tasks/contenders.cpp
  harness/tasks/measure.cpp
  harness/workload.cpp)
target_include_directories(tilewire_harness PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilewire_harness
  PUBLIC tilewire::tilewire fmt::fmt nlohmann_json::nlohmann_json)

add_executable(tilewire_cli
  bench.cpp
  bench_tasks.cpp
  copy/measure.cpp
  copy/report.cpp
  demo/demo.cpp
  demo/model.cpp
  info.cpp
  main.cpp
  rows/measure.cpp
  rows/report.cpp
  run/children.cpp
  run/job.cpp
  run/spawner.cpp
  run/supervisor.cpp
  topology.cpp)
set_target_properties(tilewire_cli PROPERTIES OUTPUT_NAME tilewire)
target_link_libraries(tilewire_cli PRIVATE tilewire_harness CLI11::CLI11 PkgConfig::hwloc)
