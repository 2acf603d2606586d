ncclpp_add_suite(bench_tests SOURCES method_test.cpp ../../examples/tools/bench/reference.cpp)

ncclpp_is_selected(selected "${ncclpp_SOURCE_DIR}/examples/tools/bench")
if(NOT NCCLPP_BUILD_EXAMPLES OR NOT selected)
  return()
endif()

find_package(Python3 3.9 COMPONENTS Interpreter)
function(ncclpp_add_bench_test name case program)
  set(command "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/program_test.py" ${case})
  if(NOT Python3_FOUND)
    set(command sh -c "echo 'SKIPPED: needs Python 3.9' && exit ${ncclpp_skip_status}")
  endif()
  ncclpp_add_test(bench.${name} COMMAND ${command} ENVIRONMENT "BENCH=$<TARGET_FILE:${program}>"
    ${ARGN})
endfunction()

foreach(case Results Format CommandLine Launched Overhead OneGpu)
  ncclpp_add_bench_test(${case}_sim ${case} ncclpp-bench_sim)
endforeach()
ncclpp_add_bench_test(OneGpu OneGpu ncclpp-bench GPU DEPENDS ncclpp-bench)
