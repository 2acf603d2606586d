# Settings for the simulator, tests and examples. None of this reaches a program that links ncclpp.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Type of build" FORCE)
endif()
if(NOT CMAKE_CXX_STANDARD OR CMAKE_CXX_STANDARD LESS 17)
  set(CMAKE_CXX_STANDARD 17)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wconversion;$<$<BOOL:${NCCLPP_WERROR}>:-Werror>>")

# Sets ncclpp_has_gpu. Asks the CUDA runtime, because a device file proves nothing about the driver.
function(ncclpp_detect_gpu)
  if(NOT NCCLPP_GPU STREQUAL "AUTO")
    set(found ${NCCLPP_GPU})
    set(reason "NCCLPP_GPU is ${NCCLPP_GPU}")
  elseif(ncclpp_missing_libraries)
    set(found OFF)
    string(STRIP "${ncclpp_missing_libraries}" reason)
  elseif(CMAKE_CROSSCOMPILING OR NOT CUDARuntime_LIBRARY)
    set(found OFF)
    set(reason "not probed; set NCCLPP_GPU")
  else()
    try_run(ncclpp_probe_status ncclpp_probe_built "${PROJECT_BINARY_DIR}/gpu_probe"
      "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/gpu_probe.cpp"
      LINK_LIBRARIES ncclpp::vendor_headers "${CUDARuntime_LIBRARY}"
      COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE reason)
    if(NOT ncclpp_probe_built)
      message(FATAL_ERROR "Cannot build a program with ${CUDARuntime_LIBRARY}:\n${log}")
    endif()
    string(COMPARE EQUAL "${ncclpp_probe_status}" 0 found)
  endif()
  set(ncclpp_has_gpu ${found} PARENT_SCOPE)

  if(found)
    set(backend "gpu")
  else()
    set(backend "simulator")
  endif()
  message(STATUS "ncclpp runs its programs on: ${backend} (${reason})")
  file(WRITE "${PROJECT_BINARY_DIR}/backend.txt" "${backend} ${reason}\n")  # for the run scripts
endfunction()

if(NCCLPP_BUILD_TESTS OR NCCLPP_BUILD_EXAMPLES)
  ncclpp_detect_gpu()
  # `gpu_tests` builds what `ctest -L gpu` runs, and no more.
  add_custom_target(gpu_tests)
  cmake_path(GET CUDARuntime_LIBRARY PARENT_PATH ncclpp_cuda_libraries)
  find_program(NCCLPP_NVCC nvcc
    HINTS "${ncclpp_cuda_libraries}/../bin" "${ncclpp_cuda_libraries}/../../../bin")
endif()

# ncclpp_add_objects(<name> [HEADER_ONLY] <source>...)
#
# Compiles sources once, as one translation unit, for linking with either backend. Unless they are
# HEADER_ONLY, they share ncclpp::separate.
function(ncclpp_add_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HEADER_ONLY" "" "")
  add_library(${name} OBJECT ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC ncclpp::fmt)
  if(NOT arg_HEADER_ONLY)
    target_link_libraries(${name} PUBLIC ncclpp::separate)
  endif()
  list(LENGTH arg_UNPARSED_ARGUMENTS count)
  if(count GREATER 1 AND NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
