# Included by CTest: makes a test of each case in a Catch2 program. Catch2's own script cannot turn
# tags into properties.

cmake_policy(VERSION 3.21)

function(ncclpp_discover_cases)
  cmake_parse_arguments(arg "" "PREFIX;MODE;FILTER;PROGRAM;TIMEOUT;SKIP_STATUS;GPU_SLOTS;SANITIZER"
    "ENVIRONMENT" ${ARGN})
  set(suite_labels ${arg_MODE})
  set(slots ${arg_GPU_SLOTS})
  set(wrapper "")
  if(arg_MODE STREQUAL "sim")
    set(slots 1)
  elseif(arg_MODE STREQUAL "memcheck")
    list(APPEND suite_labels gpu)
    # Tests provoke API errors on purpose, and so does NCCL while it probes the machine.
    set(wrapper "${arg_SANITIZER}" --tool memcheck --error-exitcode 1 --report-api-errors no
      --destroy-on-device-error kernel)  # so that one run shows every finding
  endif()

  string(STRIP "${arg_FILTER}" filter)
  execute_process(COMMAND "${arg_PROGRAM}" --list-for-ctest ${filter}
    OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  if(NOT status EQUAL 0 OR listing STREQUAL "")
    # Not built, broken or empty: that must fail, not vanish from the results.
    add_test("${arg_PREFIX}: lists its cases" "${arg_PROGRAM}" ${filter})
    set_tests_properties("${arg_PREFIX}: lists its cases" PROPERTIES LABELS "${suite_labels}" TIMEOUT 60)
    return()
  endif()
  if(wrapper AND NOT arg_SANITIZER)
    add_test(${arg_PREFIX} sh -c "echo SKIPPED: compute-sanitizer is not installed && exit ${arg_SKIP_STATUS}")
    set_tests_properties(${arg_PREFIX} PROPERTIES LABELS "${suite_labels}" SKIP_RETURN_CODE ${arg_SKIP_STATUS})
    return()
  endif()

  string(REGEX MATCHALL "[^\n]+" lines "${listing}")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "^([^\t]*)\t(.*)$" line "${line}")
    set(case "${CMAKE_MATCH_1}")
    set(name "${arg_PREFIX}: ${case}")
    string(REPLACE " " ";" tags "${CMAKE_MATCH_2}")
    set(labels ${suite_labels})
    set(serial OFF)
    if("slow" IN_LIST tags AND arg_MODE STREQUAL "sim")
      list(APPEND labels slow)
    endif()
    if("serial" IN_LIST tags)
      set(serial ON)
    endif()
    add_test("${name}" ${wrapper} "${arg_PROGRAM}" --case "${case}")
    set_tests_properties("${name}" PROPERTIES LABELS "${labels}" TIMEOUT ${arg_TIMEOUT} PROCESSORS ${slots}
      RUN_SERIAL ${serial} SKIP_RETURN_CODE ${arg_SKIP_STATUS} ENVIRONMENT "${arg_ENVIRONMENT}")
    if("slow" IN_LIST labels)
      set_tests_properties("${name}" PROPERTIES COST 100)  # It starts early, so as not to end alone.
    endif()
  endforeach()
endfunction()
