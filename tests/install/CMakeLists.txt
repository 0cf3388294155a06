# Here the examples meet this project's warnings and clang-tidy. The tests build them again, as a
# user would.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples examples)

# A sanitized library would need the same flags in every program that links it.
if(TILEWIRE_SANITIZE OR NOT TILEWIRE_CLI)
  return()
endif()

function(add_install_test name)
  add_test(NAME Install.${name}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${name} ${PROJECT_BINARY_DIR})
  set(environment CMAKE=${CMAKE_COMMAND} CC=${CMAKE_C_COMPILER} CXX=${CMAKE_CXX_COMPILER}
                  LIBDIR=${CMAKE_INSTALL_LIBDIR})
  set_tests_properties(Install.${name} PROPERTIES
                       LABELS cpu TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()

add_install_test(examples_build_and_run_through_find_package)
add_install_test(c_example_builds_as_strict_c99_through_pkg_config)
add_install_test(the_page_on_kernels_shows_a_program_and_its_stale_read)
add_install_test(the_page_on_queue_pairs_shows_a_program)
add_install_test(library_exports_exactly_the_functions_of_the_header)
