# Stand-ins that the checks open by path.
add_library(health_fake_nvml MODULE fake_nvml.cpp)
# As for the simulator: its callers declare the same ABI under other names.
target_compile_options(health_fake_nvml PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
add_library(health_fake_nccl MODULE fake_nccl.cpp)
target_link_libraries(health_fake_nccl PRIVATE ncclpp_sim)

set(definitions
  FAKE_NVML="$<TARGET_FILE:health_fake_nvml>"
  FAKE_NCCL="$<TARGET_FILE:health_fake_nccl>"
  SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
set(sources made_up_node.cpp limits_test.cpp readers_test.cpp check_test.cpp output_test.cpp)
set(programs health_fake_nvml health_fake_nccl)

# The doctor's targets are made after the tests, so only generator expressions can ask for them.
if(NCCLPP_BUILD_DOCTOR)
  set(doctors ncclpp-doctor_sim)
  set(paths DOCTOR_SIM="$<TARGET_FILE:ncclpp-doctor_sim>")
  if(CUDARuntime_LIBRARY)
    list(APPEND doctors ncclpp-doctor)
    list(APPEND paths DOCTOR="$<TARGET_FILE:ncclpp-doctor>")
  endif()
  list(APPEND sources doctor_test.cpp)
  list(APPEND programs ${doctors})
  list(APPEND definitions ${paths})
  ncclpp_add_suite(health_node_tests GPU SOURCES node_test.cpp nvml_header_test.cpp
    DEFINITIONS ${paths} DEPENDS ${doctors})
endif()

ncclpp_add_suite(health_tests SOURCES ${sources} DEFINITIONS ${definitions} DEPENDS ${programs})
