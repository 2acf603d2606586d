ncclpp_add_example(ncclpp-bench INSTALL LIBRARIES ${CMAKE_DL_LIBS}
  SOURCES main.cpp arguments.cpp overhead.cpp scorecard.cpp world.cpp)

# Times of unoptimised code would mislead, whatever the build type.
if(ncclpp_has_gpu)
  target_compile_options(ncclpp-bench_objects PRIVATE -O2
    $<$<CXX_COMPILER_ID:GNU>:-Wno-error=maybe-uninitialized>)
endif()

option(NCCLPP_BENCH_TORCH "Build ncclpp-bench-torch, which also times the active Python's PyTorch" OFF)
if(NCCLPP_BENCH_TORCH)
  include(pytorch.cmake)
endif()
