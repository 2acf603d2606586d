ncclpp_find_libraries(missing nlohmann_json)
if(NOT missing)
  ncclpp_add_suite(bench_tests SOURCES method_test.cpp ../../examples/tools/bench/reference.cpp
    LIBRARIES nlohmann_json::nlohmann_json)
else()
  ncclpp_add_test(bench.method
    COMMAND sh -c "echo 'SKIPPED: needs nlohmann/json' && exit ${ncclpp_skip_status}")
endif()

ncclpp_is_selected(selected "${ncclpp_SOURCE_DIR}/examples/tools/bench")
if(NOT NCCLPP_BUILD_EXAMPLES OR NOT selected)
  return()
elseif(ncclpp_bench_lacks)
  ncclpp_add_test(bench.program
    COMMAND sh -c "echo 'SKIPPED: needs ${ncclpp_bench_lacks}' && exit ${ncclpp_skip_status}")
  return()
endif()

find_package(Python3 3.9 COMPONENTS Interpreter)
function(ncclpp_add_bench_test name case program)
  set(command "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/program_test.py" ${case})
  if(NOT Python3_FOUND)
    set(command sh -c "echo 'SKIPPED: needs Python 3.9' && exit ${ncclpp_skip_status}")
  endif()
  # .ci/setup.sh puts matplotlib there.
  ncclpp_add_test(bench.${name} COMMAND ${command} ENVIRONMENT "BENCH=$<TARGET_FILE:${program}>"
    "PYTHONPATH=${NCCLPP_FETCH_DIR}/matplotlib:$ENV{PYTHONPATH}" ${ARGN})
endfunction()

foreach(case Results Format CommandLine Launched Overhead Report Charts OneGpu)
  ncclpp_add_bench_test(${case}_sim ${case} ncclpp-bench_sim)
endforeach()
ncclpp_add_bench_test(OneGpu OneGpu ncclpp-bench GPU DEPENDS ncclpp-bench)
