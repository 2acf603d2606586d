# The faults that hang raw NCCL, in processes of their own, on the simulator and on a GPU.
ncclpp_add_suite(watch_fault_tests GPU SOURCES drill.cpp fault_test.cpp)
