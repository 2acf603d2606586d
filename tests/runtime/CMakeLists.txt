# The faults that hang raw NCCL, in processes of their own, on the simulator and on a GPU.
ncclpp_add_suite(runtime_fault_tests GPU
  SOURCES arena_test.cpp call_config_test.cpp drill.cpp exit_test.cpp fault_test.cpp
    freeing_test.cpp one_sided_test.cpp order_test.cpp own_capture_test.cpp
    random_order_test.cpp reset_test.cpp suspend_test.cpp unstoppable_test.cpp work_test.cpp)

ncclpp_add_suite(runtime_tests
  SOURCES abort_test.cpp blame_test.cpp deadline_test.cpp failure_test.cpp graph_test.cpp
    history_test.cpp limits_test.cpp mode_test.cpp process_test.cpp race_test.cpp taint_test.cpp
    teardown_test.cpp tracking_test.cpp watchdog_test.cpp
  LIBRARIES ${CMAKE_DL_LIBS}
  DEFINITIONS SOURCE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

# NCCLPP_STRESS_SCHEDULES=1000 runs the stress test in full; see stress_test.cpp.
ncclpp_add_suite(runtime_stress_tests SOURCES growth_test.cpp stress_test.cpp sweep_test.cpp
  TIMEOUT 900)

ncclpp_add_kernel_program(kernel_faults kernel_faults.cu TEST runtime.kernel_faults)
