# ncclpp-bench-torch: ncclpp-bench with PyTorch's ProcessGroupNCCL as one more contender.
#
# The process loads one libnccl.so.2, this build's, which must be of the release that PyTorch was
# built for. PyTorch's own CMake package is not used, because it demands nvcc.

if(NOT TARGET ncclpp-bench)
  message(FATAL_ERROR "NCCLPP_BENCH_TORCH needs the libraries of CUDA and NCCL")
endif()
if(NOT NCCLPP_TORCH_DIR)
  execute_process(
    COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE NCCLPP_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${NCCLPP_TORCH_DIR}/lib/libtorch_cuda.so")
  message(FATAL_ERROR "python3 has no PyTorch with CUDA. Install one, or set NCCLPP_TORCH_DIR.")
endif()

add_executable(ncclpp-bench-torch pytorch.cpp)
target_compile_options(ncclpp-bench-torch PRIVATE -O2)
target_compile_definitions(ncclpp-bench-torch PRIVATE USE_C10D_NCCL USE_DISTRIBUTED)
target_include_directories(ncclpp-bench-torch SYSTEM PRIVATE
  "${NCCLPP_TORCH_DIR}/include" "${NCCLPP_TORCH_DIR}/include/torch/csrc/api/include")
target_link_directories(ncclpp-bench-torch PRIVATE "${NCCLPP_TORCH_DIR}/lib")
target_link_libraries(ncclpp-bench-torch PRIVATE
  ncclpp-bench_objects ncclpp::ncclpp torch_cuda torch_cpu c10_cuda c10)
# PyTorch's libraries find their own dependencies when they are loaded.
target_link_options(ncclpp-bench-torch PRIVATE LINKER:--allow-shlib-undefined)
