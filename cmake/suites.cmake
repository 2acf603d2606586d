# Test programs and their registration with CTest.

# A test that cannot run here prints "SKIPPED: <reason>" and exits with this status.
set(ncclpp_skip_status 77)

# A GPU test books a quarter of CTest's parallel slots, so that at most four share the GPU.
if(NOT NCCLPP_TEST_JOBS)
  cmake_host_system_information(RESULT NCCLPP_TEST_JOBS QUERY NUMBER_OF_LOGICAL_CORES)
endif()
math(EXPR ncclpp_gpu_slots "(${NCCLPP_TEST_JOBS} + 3) / 4")

# ncclpp_add_suite(<name> SOURCES <file>... [GPU] [MEMCHECK] [LIBRARIES <target>...]
#                  [DEFINITIONS <name=value>...] [DEPENDS <target>...]
#                  [ENVIRONMENT <name=value>...] [TIMEOUT <seconds>])
#
# Builds the Catch2 program <name> on the simulator. Each case is a test in a process of its own.
# With GPU, and where there is one, the same objects become <name>_gpu, which runs the cases tagged
# [gpu] on real CUDA and NCCL. MEMCHECK also runs those tagged [memcheck] under compute-sanitizer.
# Other tags: [serial] runs alone, and [slow] is left to `tests/run --slow`.
function(ncclpp_add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU;MEMCHECK" "TIMEOUT"
    "SOURCES;LIBRARIES;DEFINITIONS;DEPENDS;ENVIRONMENT")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES OR (arg_MEMCHECK AND NOT arg_GPU))
    message(FATAL_ERROR "ncclpp_add_suite(${name}): see cmake/suites.cmake for the arguments")
  endif()
  ncclpp_is_selected(selected "${CMAKE_CURRENT_SOURCE_DIR}")
  if(NOT NCCLPP_BUILD_TESTS OR NOT selected)
    return()
  endif()
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 120)
  endif()

  ncclpp_add_objects(${name}_objects ${arg_SOURCES})
  target_link_libraries(${name}_objects PUBLIC ncclpp_test_support ${arg_LIBRARIES})
  target_compile_definitions(${name}_objects PRIVATE ${arg_DEFINITIONS})
  target_include_directories(${name}_objects PRIVATE "${ncclpp_SOURCE_DIR}/tests/sim/include")
  if(TARGET ncclpp_test_precompiled)
    target_precompile_headers(${name}_objects REUSE_FROM ncclpp_test_precompiled)
    target_link_libraries(${name}_objects PUBLIC ncclpp_test_precompiled)
  endif()

  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_objects ncclpp_test_on_sim ncclpp::separate ncclpp_sim)
  ncclpp_register_cases(${name} ${name} sim "")

  if(arg_GPU AND ncclpp_has_gpu)
    add_executable(${name}_gpu)
    target_link_libraries(${name}_gpu
      PRIVATE ${name}_objects ncclpp_test_on_gpu ncclpp::separate ncclpp::ncclpp)
    add_dependencies(gpu_tests ${name}_gpu)
    ncclpp_register_cases(${name}_gpu ${name}_gpu gpu "[gpu]")
    if(arg_MEMCHECK)
      ncclpp_register_cases(${name}_gpu ${name}_memcheck memcheck "[memcheck]")
    endif()
  endif()
endfunction()

# Has CTest ask <target> for its cases. Reads the arg_ variables of ncclpp_add_suite.
function(ncclpp_register_cases target prefix mode filter)
  if(arg_DEPENDS)
    add_dependencies(${target} ${arg_DEPENDS})
  endif()
  if(mode STREQUAL "memcheck")
    find_program(NCCLPP_COMPUTE_SANITIZER compute-sanitizer
      HINTS "${CUDARuntime_INCLUDE_DIR}/.." "${CUDARuntime_INCLUDE_DIR}/../../.."
      PATH_SUFFIXES bin compute-sanitizer)
  endif()
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${prefix}_cases.cmake")
  file(GENERATE OUTPUT "${script}" CONTENT "\
include([=[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/discover_cases.cmake]=])
ncclpp_discover_cases(PREFIX ${prefix} MODE ${mode} FILTER [=[${filter} ]=]
  PROGRAM [=[$<TARGET_FILE:${target}>]=] TIMEOUT ${arg_TIMEOUT} SKIP_STATUS ${ncclpp_skip_status}
  GPU_SLOTS ${ncclpp_gpu_slots} SANITIZER [=[${NCCLPP_COMPUTE_SANITIZER}]=] ENVIRONMENT [=[${arg_ENVIRONMENT}]=])
")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")
endfunction()

# ncclpp_add_test(<name> COMMAND <word>... [GPU] [SLOW] [SERIAL] [DEPENDS <target>...]
#                 [ENVIRONMENT <name=value>...] [TIMEOUT <seconds>])
#
# Registers any command as a test, under the suites' conventions. With GPU the test exists only
# where there is one, and `gpu_tests` builds what it DEPENDS on.
function(ncclpp_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU;SLOW;SERIAL" "TIMEOUT" "COMMAND;DEPENDS;ENVIRONMENT")
  if(NOT NCCLPP_BUILD_TESTS OR (arg_GPU AND NOT ncclpp_has_gpu))
    return()
  endif()
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 120)
  endif()
  set(labels sim)
  set(slots 1)
  if(arg_GPU)
    set(labels gpu)
    set(slots ${ncclpp_gpu_slots})
    if(arg_DEPENDS)
      add_dependencies(gpu_tests ${arg_DEPENDS})
    endif()
  endif()
  if(arg_SLOW)
    list(APPEND labels slow)
  endif()
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" TIMEOUT ${arg_TIMEOUT} PROCESSORS ${slots}
    RUN_SERIAL ${arg_SERIAL} SKIP_RETURN_CODE ${ncclpp_skip_status} ENVIRONMENT "${arg_ENVIRONMENT}")
endfunction()
