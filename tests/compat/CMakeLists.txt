# What was written against release 0.1 must build and run, unchanged, against this tree.
# If something under v0.1/ fails, mend the library: those files stand for users' programs.

set(here "${CMAKE_CURRENT_SOURCE_DIR}")
set(examples "${here}/v0.1/examples")
# Nothing here is timed. The pinned sources cannot follow clang-tidy's rules, so it is not told of them.
add_compile_options(-O0)
# Coverage is for the suites to show, and counting lines slows the compiler down.
if(CMAKE_CXX_FLAGS MATCHES "--coverage")
  string(REGEX REPLACE "--coverage|-fprofile-[^ ]+" "" CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
  add_link_options(--coverage)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)

function(ncclpp_skip_compat_test name reason)
  ncclpp_add_test(compat.${name} COMMAND sh -c "echo 'SKIPPED: ${reason}' && exit ${ncclpp_skip_status}")
endfunction()

# ncclpp_add_compat_program(<name> [HEADER_ONLY] <source>...) makes compat_<name>, on the simulator.
function(ncclpp_add_compat_program name)
  ncclpp_add_objects(compat_${name}_objects ${ARGN})
  target_link_libraries(compat_${name}_objects PUBLIC ncclpp_sim)
  set_target_properties(compat_${name}_objects PROPERTIES EXCLUDE_FROM_ALL ON)
  add_executable(compat_${name} EXCLUDE_FROM_ALL)
  target_link_libraries(compat_${name} PRIVATE compat_${name}_objects)
endfunction()

# ncclpp_add_slow_compat_test(<name> <target> [<command>...])
#
# The test builds <target> first, so a run without the slow tests never compiles it.
function(ncclpp_add_slow_compat_test name target)
  ncclpp_add_test(compat.${name}.build SLOW TIMEOUT 900
    COMMAND "${CMAKE_COMMAND}" --build "${CMAKE_BINARY_DIR}" --config "$<CONFIG>" --parallel 1 --target ${target})
  set_tests_properties(compat.${name}.build PROPERTIES FIXTURES_SETUP compat.${name} RESOURCE_LOCK build_tree)
  if(ARGN)
    ncclpp_add_test(compat.${name} SLOW COMMAND ${ARGN})
    set_tests_properties(compat.${name} PROPERTIES FIXTURES_REQUIRED compat.${name})
  endif()
endfunction()

# ---- Every public name

set(sources runner values cuda collectives communicators apis opt_in simulator)
list(TRANSFORM sources REPLACE ".+" "v0.1/api/\\0.cpp")
ncclpp_add_compat_program(api ${sources})
set_target_properties(compat_api PROPERTIES EXCLUDE_FROM_ALL OFF)
ncclpp_add_test(compat.api COMMAND compat_api)
find_path(NCCLPP_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h PATHS ${ncclpp_vendor_includes})
if(NOT NCCLPP_NVTX_INCLUDE_DIR)
  ncclpp_skip_compat_test(nvtx "this CUDA has no NVTX headers")
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND AND MPIEXEC_EXECUTABLE)
  ncclpp_add_compat_program(mpi v0.1/api/mpi.cpp)
  target_link_libraries(compat_mpi_objects PUBLIC MPI::MPI_CXX)
  ncclpp_add_slow_compat_test(mpi compat_mpi "${CMAKE_COMMAND}" -E env
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_plm_rsh_agent=false
    OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo HYDRA_IFACE=lo
    "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:compat_mpi>)
else()
  ncclpp_skip_compat_test(mpi "CMake found no MPI")
endif()

# ---- Header paths

set(folders "$<TARGET_PROPERTY:compat_api_objects,INCLUDE_DIRECTORIES>" ${MPI_CXX_INCLUDE_DIRS})
ncclpp_add_test(compat.header_paths SLOW TIMEOUT 900
  COMMAND bash "${here}/header_paths.sh" "${CMAKE_CXX_COMPILER}" ${folders})

ncclpp_add_compat_program(one_header HEADER_ONLY v0.1/one_header.cpp)
ncclpp_add_slow_compat_test(one_header compat_one_header compat_one_header)

# ---- The examples, linked as they were in 0.1

function(ncclpp_add_compat_example name)
  ncclpp_add_compat_program(${name} ${ARGN})
  ncclpp_add_slow_compat_test(${name} compat_${name}
    bash "${here}/examples.sh" ${name} $<TARGET_FILE:compat_${name}>)
endfunction()

ncclpp_add_test(compat.examples_unchanged COMMAND bash "${here}/examples.sh" unchanged)
foreach(name IN ITEMS quick_start quick_start_job stuck_rank peer_access porting single_header)
  set(source "${examples}/${name}.cpp")
  # While today's example is the same file, its program serves.
  set(today "${ncclpp_SOURCE_DIR}/examples/${name}.cpp")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${today}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E compare_files "${source}" "${today}" RESULT_VARIABLE differ)
  ncclpp_is_selected(selected "${today}")
  if(NCCLPP_BUILD_EXAMPLES AND selected AND NOT differ)
    ncclpp_add_test(compat.${name} SLOW COMMAND bash "${here}/examples.sh" ${name} $<TARGET_FILE:${name}_sim>)
  elseif(name STREQUAL "single_header")
    ncclpp_add_compat_example(${name} HEADER_ONLY "${source}")
  else()
    ncclpp_add_compat_example(${name} "${source}")
  endif()
endforeach()

set(sources main command_line worker)
list(TRANSFORM sources REPLACE ".+" "${examples}/doctor/\\0.cpp")
ncclpp_add_compat_example(doctor ${sources})

# These two also use ncclpp::detail, which no release promises to keep. The benchmark needs only
# json_string, stream_calls and driver_contexts from it. Its pytorch.cpp needs PyTorch, and its
# quick_start_raw.cpp does not use ncclpp, so neither is built.
set(sources main arguments call measurement overhead profile reference scorecard sweep world)
list(TRANSFORM sources REPLACE ".+" "${examples}/bench/\\0.cpp")
ncclpp_add_compat_example(bench HEADER_ONLY ${sources})
ncclpp_add_compat_example(side_channel_bench HEADER_ONLY "${examples}/side_channel_bench/main.cpp")

# The workloads launch kernels, which the simulator cannot run, so their host code is only compiled.
set(sources "${examples}/workloads/jacobi.cpp" "${examples}/workloads/training.cpp")
find_path(NCCLPP_CUBLAS_INCLUDE_DIR cublas_v2.h PATHS ${ncclpp_vendor_includes} NO_DEFAULT_PATH)
if(NCCLPP_CUBLAS_INCLUDE_DIR)
  list(APPEND sources "${examples}/workloads/tensor_parallel.cpp")
else()
  ncclpp_skip_compat_test(tensor_parallel "this CUDA has no cublas_v2.h")
endif()
ncclpp_add_objects(compat_workloads ${sources})
set_target_properties(compat_workloads PROPERTIES EXCLUDE_FROM_ALL ON UNITY_BUILD OFF)
ncclpp_add_slow_compat_test(workloads compat_workloads)

# ---- CMake

ncclpp_add_test(compat.selection COMMAND "${CMAKE_COMMAND}" -P "${here}/selection.cmake")
foreach(case IN ITEMS package subproject later_versions options fetch)
  ncclpp_add_test(compat.cmake.${case} SLOW TIMEOUT 600 COMMAND bash "${here}/cmake.sh" ${case}
    ENVIRONMENT "SOURCE=${ncclpp_SOURCE_DIR}" "CMAKE=${CMAKE_COMMAND}" "CXX=${CMAKE_CXX_COMPILER}"
                "CMAKE_GENERATOR=${CMAKE_GENERATOR}" "FMT_DIR=${fmt_DIR}"
                "CLI11_DIR=${CLI11_DIR}" "JSON_DIR=${nlohmann_json_DIR}"
                "CUDA_INCLUDE=${CUDARuntime_INCLUDE_DIR}" "NCCL_INCLUDE=${NCCL_INCLUDE_DIR}")
endforeach()

# ---- Two releases in one process

# ncclpp_add_vendored_copy(<name> <sed script>): a library with its own, edited, single header.
function(ncclpp_add_vendored_copy name script)
  set(original "${ncclpp_SOURCE_DIR}/include/ncclpp_single.hpp")
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(OUTPUT "${folder}/ncclpp_single.hpp" DEPENDS "${original}" VERBATIM
    COMMAND sed -E -e "${script}" "${original}" > "${folder}/ncclpp_single.hpp")
  add_library(${name} MODULE EXCLUDE_FROM_ALL two_releases/library.cpp "${folder}/ncclpp_single.hpp")
  target_include_directories(${name} PRIVATE "${folder}")
  target_link_libraries(${name} PRIVATE ncclpp_sim)
endfunction()

ncclpp_add_vendored_copy(compat_this_release "s/^$//")
ncclpp_add_vendored_copy(compat_other_release "s/^(.define NCCLPP_VERSION_MAJOR) .*/\\1 999/")
# To the loader, a copy of the file is another library. That saves compiling it again.
set(again "${CMAKE_CURRENT_BINARY_DIR}/libcompat_this_release_again.so")
add_custom_command(TARGET compat_this_release POST_BUILD BYPRODUCTS "${again}" VERBATIM
  COMMAND "${CMAKE_COMMAND}" -E copy $<TARGET_FILE:compat_this_release> "${again}")

add_executable(compat_two_releases EXCLUDE_FROM_ALL two_releases/host.cpp v0.1/api/runner.cpp)
add_dependencies(compat_two_releases compat_this_release compat_other_release)
target_link_libraries(compat_two_releases PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(compat_two_releases PRIVATE THIS_RELEASE_AGAIN="${again}"
  THIS_RELEASE="$<TARGET_FILE:compat_this_release>" OTHER_RELEASE="$<TARGET_FILE:compat_other_release>")
ncclpp_add_slow_compat_test(two_releases compat_two_releases compat_two_releases)
ncclpp_add_test(compat.two_releases.symbols SLOW COMMAND bash "${here}/two_releases/symbols.sh"
  $<TARGET_FILE:compat_this_release> $<TARGET_FILE:compat_other_release>)
set_tests_properties(compat.two_releases.symbols PROPERTIES FIXTURES_REQUIRED compat.two_releases)
