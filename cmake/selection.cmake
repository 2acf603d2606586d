# NCCLPP_ONLY: which folders of the source tree are built.

# Folders that an earlier release had under another name, as old=new.
set(ncclpp_renamed_folders
  examples/bench=examples/tools/bench
  examples/doctor=examples/tools/doctor
  examples/side_channel_bench=examples/tools/side_channel_bench
  tests/comm=tests/collectives
  tests/core=tests/base
  tests/launch=tests/bootstrap
  tests/simulator=tests/sim/tests
  tests/verdict=tests/diagnosis
  tests/watch=tests/runtime)

# Sets <variable> to the present name of <folder>. The old name holds while it has a CMakeLists.txt;
# a bare folder does not count, because git leaves one behind if it holds untracked files.
function(ncclpp_present_name variable folder)
  foreach(renamed IN LISTS ncclpp_renamed_folders)
    string(REGEX MATCH "^(.*)=(.*)$" renamed "${renamed}")
    if(folder STREQUAL CMAKE_MATCH_1 AND NOT EXISTS "${ncclpp_SOURCE_DIR}/${folder}/CMakeLists.txt")
      set(folder "${CMAKE_MATCH_2}")
    endif()
  endforeach()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Sets <variable> to whether NCCLPP_ONLY asks for <path>, a file or folder of the source tree.
function(ncclpp_is_selected variable path)
  file(RELATIVE_PATH path "${ncclpp_SOURCE_DIR}" "${path}")
  set(${variable} OFF PARENT_SCOPE)
  if(NOT NCCLPP_ONLY)
    set(${variable} ON PARENT_SCOPE)
  endif()
  foreach(wanted IN LISTS NCCLPP_ONLY)
    ncclpp_present_name(wanted "${wanted}")
    cmake_path(IS_PREFIX wanted "${path}" inside)
    if(inside)
      set(${variable} ON PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Adds each selected subfolder that has a CMakeLists.txt, except those named.
function(ncclpp_add_subfolders)
  file(GLOB lists CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/*/CMakeLists.txt")
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    ncclpp_is_selected(selected "${folder}")
    if(selected AND NOT name IN_LIST ARGN)
      add_subdirectory(${name})
    endif()
  endforeach()
endfunction()
