# The transport, launcher detection and the rendezvous, with threads for ranks and no GPU involved.
ncclpp_add_suite(bootstrap_tests SOURCES
  environment_test.cpp connection_test.cpp parser_test.cpp rendezvous_test.cpp wire_test.cpp)

# Processes that join a running job.
ncclpp_add_suite(elastic_tests GPU TIMEOUT 300
  SOURCES elastic_test.cpp elastic_mesh_test.cpp invitation_test.cpp stop_test.cpp)

# Whole jobs: the real launchers start `job_probe` and the quick start.
ncclpp_add_example(job_probe SOURCES job_probe.cpp)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  target_link_libraries(job_probe_objects PUBLIC MPI::MPI_CXX)
  target_compile_definitions(job_probe_objects PRIVATE NCCLPP_TEST_MPI)
else()
  set(MPIEXEC_EXECUTABLE "")
endif()

set(programs job_probe_sim)
ncclpp_is_selected(has_quick_start "${ncclpp_SOURCE_DIR}/examples/quick_start_job.cpp")
if(NCCLPP_BUILD_EXAMPLES AND has_quick_start)
  list(APPEND programs quick_start_job_sim)
endif()
if(ncclpp_has_gpu)
  list(TRANSFORM programs REPLACE "_sim$" "" OUTPUT_VARIABLE real_programs)
  list(APPEND programs ${real_programs})
endif()

ncclpp_add_suite(launcher_tests GPU
  SOURCES bootstrap_test.cpp launcher_test.cpp slurm_test.cpp
  DEPENDS ${programs}
  DEFINITIONS
    NCCLPP_TEST_PROGRAMS="$<TARGET_FILE_DIR:job_probe_sim>"
    NCCLPP_TEST_SHARE_GPU="${ncclpp_SOURCE_DIR}/examples/share_gpu.sh"
    NCCLPP_TEST_MPIEXEC="${MPIEXEC_EXECUTABLE}")

list(TRANSFORM ncclpp_vendor_includes PREPEND "-isystem" OUTPUT_VARIABLE vendor_flags)
ncclpp_add_test(bootstrap.fuzz SLOW
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/fuzz.sh" 10 ${vendor_flags})
