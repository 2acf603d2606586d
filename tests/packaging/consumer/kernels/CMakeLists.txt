# Programs with a .cu file, to which CMake adds CUDA's static runtime by itself.
set(CMAKE_CUDA_ARCHITECTURES 90-virtual)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(kernels OBJECT kernels.cu)
target_link_libraries(kernels PRIVATE ncclpp::sim)

add_executable(default)
target_link_libraries(default PRIVATE kernels ncclpp::sim)

add_executable(named_runtime)
target_link_libraries(named_runtime PRIVATE kernels CUDA::cudart_static ncclpp::sim)

# It must fail to link, and not take the real runtime for the sake of this one function.
add_executable(missing_function EXCLUDE_FROM_ALL)
target_link_libraries(missing_function PRIVATE kernels ncclpp::sim)
target_link_options(missing_function PRIVATE LINKER:--defsym=close_handle=cudaIpcCloseMemHandle)
