if(NOT ncclpp_bench_lacks)
  # It times ncclpp as most programs build it, unless it has no optimisation and so no times to give.
  set(form HEADER_ONLY)
  if(CMAKE_BUILD_TYPE STREQUAL "None" AND NOT ncclpp_has_gpu AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
    set(form "")
  endif()
  ncclpp_add_example(ncclpp-bench INSTALL
    LIBRARIES ncclpp_flags nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS}
    SOURCES ${form} main.cpp arguments.cpp buckets.cpp call.cpp measurement.cpp overhead.cpp
      profile.cpp reference.cpp scorecard.cpp sweep.cpp world.cpp)

  # Times of unoptimised code would mislead, whatever the build type.
  if(ncclpp_has_gpu)
    target_compile_options(ncclpp-bench_objects PRIVATE -O2)
  endif()

  option(NCCLPP_BENCH_TORCH "Build ncclpp-bench-torch, which also times the active Python's PyTorch" OFF)
  if(NCCLPP_BENCH_TORCH)
    include(pytorch.cmake)
  endif()
endif()

# The baseline of compile_time.py is a working program.
ncclpp_add_example(quick_start_raw SOURCES HEADER_ONLY compile_time/quick_start_raw.cpp)
ncclpp_add_test(example.quick_start_raw_sim COMMAND quick_start_raw_sim)
# Its other files are never built here; this puts them where editors and clang-tidy find them.
foreach(name buffers calls job)
  ncclpp_add_objects(compile_time_${name} compile_time/${name}.cpp)
  set_target_properties(compile_time_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endforeach()
