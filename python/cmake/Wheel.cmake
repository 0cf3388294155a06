# What a wheel holds besides the Python sources:
#   tilewire/_core.*.so    the extension
#   tilewire/_native/      the library, its modules, the program, and the libraries they need
#   <scripts>/tilewire     the program again, for PATH, so that starting it starts no Python

set(native tilewire/_native)

# One file, since a wheel cannot hold the links of a versioned library.
set_property(TARGET tilewire PROPERTY VERSION)
set_property(TARGET tilewire PROPERTY SOVERSION)
# Its own name, so that a process can also load an installed libtilewire of another version.
set_target_properties(tilewire PROPERTIES OUTPUT_NAME tilewire-python INSTALL_RPATH $ORIGIN)
set_target_properties(tilewire_python PROPERTIES INSTALL_RPATH $ORIGIN/_native)

# The way from the scripts' directory to the packages' depends on who installs the wheel.
set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
set(program_rpath
  ../lib/${python}/site-packages    # virtual environments, conda and --user
  ../lib64/${python}/site-packages  # Fedora and SUSE
  ../lib/${python}/dist-packages    # Debian and Ubuntu
  ..                                # --target
  ../..)                            # an unpacked wheel, and the copy in the package
list(TRANSFORM program_rpath REPLACE "(.+)" "$ORIGIN/\\1/${native}")
set_target_properties(tilewire_cli PROPERTIES INSTALL_RPATH "${program_rpath}")

install(TARGETS tilewire_python DESTINATION tilewire)
install(TARGETS tilewire tilewire_cli DESTINATION ${native})
# NVIDIA's driver and UCX are the system's, and only their modules need them.
foreach(module tilewire_cuda tilewire_ucx)
  if(TARGET ${module})
    set_target_properties(${module} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${module} DESTINATION ${native})
  endif()
endforeach()

find_program(PATCHELF patchelf REQUIRED)
install(CODE "
  set(built_library [[$<TARGET_FILE:tilewire>]])
  set(built_program [[$<TARGET_FILE:tilewire_cli>]])
  set(extension [[$<TARGET_FILE_NAME:tilewire_python>]])
  set(native \"\${CMAKE_INSTALL_PREFIX}/${native}\")
  set(scripts [[${SKBUILD_SCRIPTS_DIR}]])
  set(licenses [[${SKBUILD_METADATA_DIR}/licenses/third-party]])
  set(patchelf [[${PATCHELF}]])
  set(nanobind_dir [[${NB_DIR}]])
  set(compiled_in [[${CLI11_CONFIG};${nlohmann_json_CONFIG}]])")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/Bundle.cmake)
