# Runs at install time, with the variables that Wheel.cmake sets. Copies into the wheel the shared
# libraries that not every Linux system has, and the licences of all third-party code.
cmake_minimum_required(VERSION 4.4)

function(patch)
  execute_process(COMMAND ${patchelf} ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# Copies the copyright file of the Debian package that holds `file`, and the texts that it cites.
function(copy_license file)
  cmake_path(GET file FILENAME name)
  execute_process(COMMAND dpkg-query --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" package "${owner}")
  set(copyright /usr/share/doc/${package}/copyright)
  if(NOT EXISTS ${copyright})
    # scripts/wheel looks for this file. A wheel that stays on this machine needs no notices.
    file(APPEND ${licenses}/MISSING "${file}\n")
    return()
  endif()
  file(COPY_FILE ${copyright} ${licenses}/${package})
  file(READ ${copyright} text)
  string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" cited "${text}")
  foreach(path ${cited})
    cmake_path(GET path FILENAME name)
    if(EXISTS ${path})
      file(COPY_FILE ${path} ${licenses}/${name})
    endif()
  endforeach()
endfunction()

cmake_path(GET built_library FILENAME library_name)
file(GET_RUNTIME_DEPENDENCIES
  LIBRARIES ${built_library}
  EXECUTABLES ${built_program}
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so" "^${library_name}"
  RESOLVED_DEPENDENCIES_VAR dependencies)

# Each copy gets a name of its own: the loader shares libraries by name, and other packages in the
# process may need other versions.
file(GLOB modules ${native}/libtilewire-cuda.so ${native}/libtilewire-ucx.so)
set(binaries ${native}/${library_name} ${native}/tilewire ${native}/../${extension} ${modules})
set(renames "")
foreach(dependency ${dependencies})
  cmake_path(GET dependency FILENAME name)
  string(REGEX REPLACE "^lib" "libtilewire-" private_name ${name})
  file(COPY_FILE ${dependency} ${native}/${private_name})
  # Two runs: patchelf can corrupt a file when it makes both changes at once.
  patch(--set-soname ${private_name} ${native}/${private_name})
  patch(--set-rpath $ORIGIN ${native}/${private_name})
  list(APPEND binaries ${native}/${private_name})
  list(APPEND renames --replace-needed ${name} ${private_name})
endforeach()
foreach(binary ${binaries})
  patch(${renames} ${binary})
endforeach()
file(COPY ${native}/tilewire DESTINATION ${scripts})

file(MAKE_DIRECTORY ${licenses})
foreach(file ${dependencies} ${compiled_in})
  copy_license(${file})
endforeach()
file(GLOB_RECURSE nanobind_license ${nanobind_dir}-*.dist-info/LICENSE)
file(COPY_FILE ${nanobind_license} ${licenses}/nanobind)
# nanobind's hash map carries its licence at the top of its header.
file(READ ${nanobind_dir}/ext/robin_map/include/tsl/robin_map.h header)
string(FIND "${header}" "#ifndef" notice_length)
string(SUBSTRING "${header}" 0 ${notice_length} notice)
file(WRITE ${licenses}/robin-map "${notice}")
