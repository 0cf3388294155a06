# Finds what the library and the program need, and names everything missing in one message.

set(missing "")

macro(tilewire_find_cmake package debian_name)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${debian_name})
  endif()
endmacro()

# A third argument limits the version, as in ">=1.0".
macro(tilewire_find_pkg_config module debian_name)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${module} QUIET IMPORTED_TARGET ${module}${ARGN})
  endif()
  if(NOT ${module}_FOUND)
    list(APPEND missing ${debian_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  list(APPEND missing pkg-config)
endif()

tilewire_find_cmake(fmt libfmt-dev)
tilewire_find_pkg_config(libhwy libhwy-dev ">=1.0")
if(PKG_CONFIG_FOUND AND NOT libhwy_FOUND)
  execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --modversion libhwy
                  OUTPUT_VARIABLE old_highway OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT old_highway STREQUAL "")
    message(FATAL_ERROR "Building tilewire needs Highway (libhwy) 1.0 or newer, but found "
                        "${old_highway}. Debian 12, Ubuntu 24.04 and later have it as libhwy-dev; "
                        "elsewhere, build it and add its libhwy.pc to PKG_CONFIG_PATH.\n")
  endif()
endif()
tilewire_find_pkg_config(libsodium libsodium-dev)
if(TILEWIRE_CLI)
  tilewire_find_cmake(CLI11 libcli11-dev)
  tilewire_find_cmake(nlohmann_json nlohmann-json3-dev)
  tilewire_find_pkg_config(hwloc libhwloc-dev)
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Building tilewire needs more packages. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${missing}\n")
endif()

set(ucx_FOUND FALSE)
if(TILEWIRE_UCX)
  unset(ucx_FOUND)
  pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx>=1.13)
  if(NOT ucx_FOUND)
    message(STATUS "Without UCX 1.13 or later (libucx-dev), jobs will run on one host only")
  endif()
endif()
