# The simulator: the CUDA runtime and NCCL on host memory. See docs/simulator.md.
find_package(Threads REQUIRED)

file(GLOB sim_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(ncclpp_sim SHARED ${sim_sources})
target_include_directories(ncclpp_sim PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(ncclpp_sim PUBLIC ncclpp_headers PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(ncclpp_sim PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)

# Optimised in every build, because tests make millions of calls. No contraction, so that
# reductions round the same way on every host.
target_compile_options(ncclpp_sim PRIVATE -O1 -ffp-contract=off)
# ncclpp calls the driver through types of its own with the same ABI. Like the vendors' libraries,
# this one must not tell clang's UBSan what its own are named.
target_compile_options(ncclpp_sim PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
# Its threads run until the process ends, so dlclose must not unmap it.
target_link_options(ncclpp_sim PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)

# A folder in which the linker finds the simulator under the vendors' names. CMake and nvcc add
# -lcudart_static to a program with .cu files, and one function missing from the simulator would
# otherwise bring in all of the real runtime, in the simulator's place.
set(vendor_names "$<TARGET_FILE_DIR:ncclpp_sim>/ncclpp-sim")
add_custom_command(TARGET ncclpp_sim POST_BUILD VERBATIM
  COMMAND "${CMAKE_COMMAND}" -E make_directory "${vendor_names}")
foreach(name libcudart.so libcudart_static.a libnccl.so)
  add_custom_command(TARGET ncclpp_sim POST_BUILD VERBATIM COMMAND "${CMAKE_COMMAND}" -E
    create_symlink "../$<TARGET_FILE_NAME:ncclpp_sim>" "${vendor_names}/${name}")
endforeach()

# The simulator goes first on the command line, so that it also wins where a program, or a library
# of the program's, names the real CUDA or NCCL.
set(simulator "$<TARGET_NAME:ncclpp_sim>")
target_link_options(ncclpp_sim INTERFACE
  "$<HOST_LINK:LINKER:--push-state$<COMMA>--no-as-needed>"
  "$<HOST_LINK:$<TARGET_FILE:${simulator}>>"
  "$<HOST_LINK:LINKER:--pop-state>"
  "$<HOST_LINK:-L$<TARGET_FILE_DIR:${simulator}>/ncclpp-sim>")
