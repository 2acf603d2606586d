if(ncclpp_workloads_lack)
  ncclpp_add_test(workloads COMMAND sh -c "echo 'SKIPPED: needs ${ncclpp_workloads_lack}'; exit 77")
  return()
endif()

# These two compute on the host, and so also run on the simulator.
ncclpp_add_example(elastic_training SOURCES elastic_training.cpp LIBRARIES ncclpp_flags)
set(compare "${CMAKE_CURRENT_SOURCE_DIR}/elastic_training_test.sh")
ncclpp_add_test(workload.elastic_training GPU DEPENDS elastic_training TIMEOUT 240
  COMMAND "${compare}" $<TARGET_FILE:elastic_training> 5)
if(TARGET elastic_training_sim)
  ncclpp_add_test(workload.elastic_training_sim.alone COMMAND elastic_training_sim)
  ncclpp_add_test(workload.elastic_training_sim.fresh_init ENVIRONMENT NCCLPP_SIM_NCCL_VERSION=22809
    COMMAND "${compare}" $<TARGET_FILE:elastic_training_sim> 0)
  ncclpp_add_test(workload.elastic_training_sim.nccl_grow ENVIRONMENT NCCLPP_SIM_NCCL_VERSION=22902
    COMMAND "${compare}" $<TARGET_FILE:elastic_training_sim> 6)
endif()

ncclpp_add_example(experts SOURCES experts.cpp LIBRARIES ncclpp_flags)
set(run_ranks "${PROJECT_SOURCE_DIR}/tests/support/run_ranks.sh")
ncclpp_add_test(workload.experts GPU DEPENDS experts TIMEOUT 60
  COMMAND "${run_ranks}" 3 0 $<TARGET_FILE:experts>)
if(TARGET experts_sim)
  ncclpp_add_test(workload.experts_sim.1 COMMAND experts_sim)
  ncclpp_add_test(workload.experts_sim.5 COMMAND "${run_ranks}" 5 0 $<TARGET_FILE:experts_sim>)
endif()

# The others launch kernels, so they need nvcc and a GPU: the simulator cannot run them.
find_library(NCCLPP_CUBLAS cublas HINTS "${ncclpp_cuda_libraries}")
if(ncclpp_missing_libraries OR NOT NCCLPP_NVCC OR NOT NCCLPP_CUBLAS)
  message(STATUS "ncclpp leaves out the workloads, which need nvcc, cuBLAS, CUDA and NCCL")
  ncclpp_add_test(workloads GPU COMMAND sh -c "echo 'SKIPPED: no nvcc or no cuBLAS'; exit 77")
  return()
endif()

# A plain command, so that the rest of the project needs no CUDA language.
add_custom_command(OUTPUT kernels.o
  COMMAND "${NCCLPP_NVCC}" -std=c++17 -O2 --extended-lambda $<$<BOOL:${ncclpp_has_gpu}>:-arch=native>
          -Xcompiler=-fPIC,-Wall,-Wextra $<$<BOOL:${NCCLPP_WERROR}>:-Werror=all-warnings>
          -c "${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu" -o kernels.o
  DEPENDS kernels.cu kernels.hpp
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(workload_kernels STATIC "${CMAKE_CURRENT_BINARY_DIR}/kernels.o")
set_target_properties(workload_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(workload_kernels INTERFACE ncclpp::cudart)

foreach(name IN ITEMS tensor_parallel jacobi training)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name}
    PRIVATE workload_kernels ncclpp_flags ncclpp::separate ncclpp::ncclpp ncclpp::fmt)
endforeach()
target_link_libraries(tensor_parallel PRIVATE "${NCCLPP_CUBLAS}")

# test_workload(<test name> <ranks> <ranks expected to die> <program> <argument>...)
function(test_workload test ranks deaths program)
  ncclpp_add_test(workload.${test} GPU DEPENDS ${program} TIMEOUT 90
    COMMAND "${run_ranks}" ${ranks} ${deaths}
            $<TARGET_FILE:${program}> ${ARGN})
endfunction()

# Ranks that share a GPU take turns on it, so they get less to do.
test_workload(tensor_parallel.1 1 0 tensor_parallel)
foreach(ranks IN ITEMS 2 4)
  test_workload(tensor_parallel.${ranks} ${ranks} 0 tensor_parallel 512 1024 4096)
endforeach()
foreach(ranks IN ITEMS 1 2 4)
  test_workload(jacobi.${ranks} ${ranks} 0 jacobi 101 64 60)
  test_workload(training.${ranks} ${ranks} 0 training 15)
endforeach()
test_workload(training.recovers 4 1 training 15 --kill 0 8)
