# Installs the library, its headers, the program, a CMake package and a pkg-config file. No installed
# file names the prefix, so the tree can be moved. A wheel has its own layout (python/).
if(SKBUILD)
  return()
endif()

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilewire)
install(TARGETS tilewire EXPORT tilewire INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(module tilewire_cuda tilewire_ucx)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()
install(DIRECTORY include/ TYPE INCLUDE)

# The library's dependencies are all private, so its exported target is the whole package.
install(EXPORT tilewire NAMESPACE tilewire:: FILE tilewireConfig.cmake DESTINATION ${package_dir})
# Before 1.0, a minor version may change the interface.
write_basic_package_version_file(tilewireConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilewireConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tilewire.pc.in tilewire.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tilewire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TILEWIRE_CLI)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET tilewire_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
  install(TARGETS tilewire_cli)
endif()
