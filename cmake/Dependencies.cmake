# Finds what the library and the program need, and names everything missing in one message.

set(missing "")

macro(tilewire_find_cmake package debian_name)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${debian_name})
  endif()
endmacro()

macro(tilewire_find_pkg_config module debian_name)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${module} QUIET IMPORTED_TARGET ${module})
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
tilewire_find_pkg_config(libhwy libhwy-dev)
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
