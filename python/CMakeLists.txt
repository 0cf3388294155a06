# The Python package. A plain build leaves it importable in build/python; pip installs it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3.1 CONFIG REQUIRED)

nanobind_add_module(tilewire_python NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tilewire
  ext/arrays.cpp
  ext/communicator.cpp
  ext/copy.cpp
  ext/device_array.cpp
  ext/dlpack.cpp
  ext/errors.cpp
  ext/expert_parallel.cpp
  ext/init.cpp
  ext/module.cpp
  ext/numpy.cpp
  ext/pending.cpp
  ext/scalars.cpp
  ext/scheduler.cpp
  ext/task.cpp
  ext/torch.cpp
  ext/waiting.cpp
  ext/window.cpp)
target_link_libraries(tilewire_python PRIVATE tilewire::tilewire fmt::fmt Python::NumPy)
target_compile_definitions(tilewire_python PRIVATE NPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION)
# A call finds the caches full of rows, so every line of code that it need not touch counts.
target_compile_options(tilewire_python PRIVATE -fno-plt)
target_compile_options(nanobind-static PRIVATE -fno-plt)
# nanobind's own sources are not held to this project's warnings.
target_compile_options(nanobind-static PRIVATE -w)

set(package ${CMAKE_CURRENT_BINARY_DIR}/tilewire)
set_target_properties(tilewire_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

# Links, so that an edit to the Python sources needs no build.
file(MAKE_DIRECTORY ${package}/_native)
file(GLOB sources CONFIGURE_DEPENDS tilewire/*.py tilewire/*.pyi tilewire/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tilewire ${package}/_native/tilewire SYMBOLIC)

if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  # bench/ep_python.py loads this from beside the package.
  add_library(ep_python_timer MODULE ${PROJECT_SOURCE_DIR}/bench/ep_python_timer.cpp)
  target_link_libraries(ep_python_timer PRIVATE tilewire::tilewire)
  set_target_properties(ep_python_timer PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
