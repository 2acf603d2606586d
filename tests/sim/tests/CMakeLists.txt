# What only the simulator can show: its controls, several GPUs, and the same-host transport.
ncclpp_add_suite(simulator_tests
  SOURCES controls.cpp collectives.cpp faults.cpp kernels.cpp processes.cpp scale.cpp)
