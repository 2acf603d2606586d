# The values of NCCLPP_ONLY that worked in 0.1 select the same things. Run with cmake -P.
cmake_minimum_required(VERSION 3.21)
include("${CMAKE_CURRENT_LIST_DIR}/../../cmake/selection.cmake")

# expect(<value of NCCLPP_ONLY> <folder> ON|OFF)
function(expect NCCLPP_ONLY folder expected)
  ncclpp_is_selected(selected "${ncclpp_SOURCE_DIR}/${folder}")
  if(NOT selected STREQUAL expected)
    message(SEND_ERROR "With NCCLPP_ONLY=${NCCLPP_ONLY}, ${folder} is ${selected}")
  endif()
endfunction()

# In this tree, each folder of 0.1 still leads to something to build.
get_filename_component(ncclpp_SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
foreach(old IN ITEMS examples examples/bench examples/doctor examples/side_channel_bench
    examples/workloads tests tests/bench tests/comm tests/conformance tests/core tests/cuda
    tests/health tests/hosts tests/launch tests/packaging tests/sim tests/simulator tests/support
    tests/verdict tests/watch)
  ncclpp_present_name(folder ${old})
  if(NOT EXISTS "${ncclpp_SOURCE_DIR}/${folder}/CMakeLists.txt")
    message(SEND_ERROR "${old} selects nothing: add its new name to cmake/selection.cmake")
  endif()
endforeach()

# In a made-up tree, an old name holds until its CMakeLists.txt has gone.
set(ncclpp_SOURCE_DIR "${CMAKE_CURRENT_BINARY_DIR}/made_up_tree")
file(WRITE "${ncclpp_SOURCE_DIR}/tests/comm/CMakeLists.txt" "")
expect(tests/comm tests/comm ON)
expect(tests/comm tests/collectives OFF)
file(REMOVE "${ncclpp_SOURCE_DIR}/tests/comm/CMakeLists.txt")
expect(tests/comm tests/collectives ON)
file(REMOVE_RECURSE "${ncclpp_SOURCE_DIR}")
expect(tests/core tests/base ON)
expect(tests/launch tests/bootstrap ON)
expect(tests/simulator tests/sim/tests ON)
expect(tests/verdict tests/diagnosis ON)
expect(tests/watch tests/runtime ON)
expect(tests/watch tests/diagnosis OFF)
expect("tests;examples/doctor" examples/tools/doctor ON)
expect("tests;examples/doctor" examples/tools/bench OFF)
expect(examples/side_channel_bench examples/tools/side_channel_bench ON)
expect(examples examples/tools/bench ON)
expect(examples/tools examples/tools/bench ON)
expect("" examples/tools/bench ON)
