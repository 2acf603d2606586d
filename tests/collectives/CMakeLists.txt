# The same cases on simulated GPUs and on a real one.
ncclpp_add_suite(collective_tests GPU MEMCHECK
  SOURCES reference.cpp script.cpp data_cases.cpp usage_cases.cpp lifetime_cases.cpp collectives_test.cpp
          bucket_data_test.cpp exchange_test.cpp
  ENVIRONMENT NCCLPP_SIM_DEVICES=8 NCCL_SOCKET_IFNAME==lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0
  TIMEOUT 240)

ncclpp_find_or_download(dlpack "" 1.3)
ncclpp_add_suite(comm_tests
  SOURCES checks_test.cpp group_test.cpp creation_test.cpp options_test.cpp team_test.cpp
          versions_test.cpp steady_state_test.cpp fmt_test.cpp views_test.cpp
          window_test.cpp bucket_test.cpp values_test.cpp
  LIBRARIES $<TARGET_NAME_IF_EXISTS:dlpack::dlpack>)

# CI's ThreadSanitizer build runs this with the newest header.
find_package(Python3 3.9 COMPONENTS Interpreter)
set(command "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/nccl_functions.py"
  "${NCCL_INCLUDE_DIR}/nccl.h" "${ncclpp_SOURCE_DIR}/docs/nccl-functions.md")
if(NOT Python3_FOUND)
  set(command sh -c "echo 'SKIPPED: needs Python 3.9' && exit ${ncclpp_skip_status}")
endif()
ncclpp_add_test(collectives.nccl_functions COMMAND ${command})
