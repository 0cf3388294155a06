# Everything below the C interface, as objects that white-box tests can link too.
add_library(tilewire_internal OBJECT
  base/error.cpp
  base/fork.cpp
  base/hash.cpp
  base/machine.cpp
  base/module.cpp
  base/settings.cpp
  bootstrap/address.cpp
  bootstrap/invitation.cpp
  bootstrap/meeting.cpp
  bootstrap/mesh.cpp
  bootstrap/socket.cpp
  bootstrap/tcp.cpp
  comm/background.cpp
  comm/captures.cpp
  comm/collective.cpp
  comm/collective_gpu.cpp
  comm/communicator.cpp
  comm/copies.cpp
  comm/cpu_queue.cpp
  comm/exit.cpp
  comm/far_copies.cpp
  comm/far_peers.cpp
  comm/gpu.cpp
  comm/gpu_joiner.cpp
  comm/gpu_wait.cpp
  comm/health.cpp
  comm/join.cpp
  comm/network_joiner.cpp
  comm/queue_pairs.cpp
  comm/staging_area.cpp
  comm/traffic.cpp
  comm/user_kernel.cpp
  comm/window.cpp
  devices/cpu/budget.cpp
  devices/cpu/engine.cpp
  devices/cpu/quantize.cpp
  devices/cpu/rows.cpp
  devices/cpu/team.cpp
  devices/cuda/loader.cpp
  devices/sim/cache.cpp
  devices/sim/channel.cpp
  devices/sim/core.cpp
  devices/sim/device.cpp
  devices/sim/memory.cpp
  devices/sim/past.cpp
  devices/sim/processor.cpp
  devices/sim/queue.cpp
  devices/sim/world.cpp
  ep/combine.cpp
  ep/crossing.cpp
  ep/dispatch.cpp
  ep/layer.cpp
  ep/matrix.cpp
  ep/origins.cpp
  ep/publish.cpp
  scheduler/actors.cpp
  scheduler/board.cpp
  scheduler/buffers.cpp
  scheduler/graph.cpp
  scheduler/kinds.cpp
  scheduler/scheduler.cpp
  scheduler/threads.cpp
  scheduler/worker.cpp
  transports/shm/arena.cpp
  transports/shm/segment.cpp
  transports/ucx/loader.cpp)
target_include_directories(tilewire_internal PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tilewire_internal
  PUBLIC fmt::fmt PkgConfig::libhwy PkgConfig::libsodium Threads::Threads ${CMAKE_DL_LIBS})
# These would only repeat the baseline's code or NEON's.
set_source_files_properties(devices/cpu/quantize.cpp devices/cpu/rows.cpp
  PROPERTIES COMPILE_DEFINITIONS
  "HWY_WANT_AVX3_DL;HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

add_library(tilewire SHARED
  api/comm.cpp
  api/copy.cpp
  api/ep.cpp
  api/facts.cpp
  api/kernel.cpp
  api/pending.cpp
  api/plan.cpp
  api/queue.cpp
  api/rows.cpp
  api/scheduler.cpp
  api/window.cpp)
add_library(tilewire::tilewire ALIAS tilewire)
target_include_directories(tilewire PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tilewire PRIVATE $<BUILD_INTERFACE:tilewire_internal>)
set_source_files_properties(api/facts.cpp PROPERTIES COMPILE_DEFINITIONS
  TILEWIRE_VERSION="${PROJECT_VERSION}")
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# nodelete: fork handlers and threads outlive a dlclose.
target_link_options(tilewire PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(tilewire PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${exports})

if(CUDAToolkit_FOUND)
  add_subdirectory(devices/cuda/module)
endif()
if(ucx_FOUND)
  add_subdirectory(transports/ucx/module)
endif()
