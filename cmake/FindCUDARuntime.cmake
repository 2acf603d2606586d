# Finds the CUDA runtime for host code. Unlike FindCUDAToolkit it needs no nvcc, understands pip
# wheels, and accepts headers without a library.
#
# Looks, in order, in: the toolkit that the project already uses, CUDAToolkit_ROOT, CMAKE_PREFIX_PATH,
# $CUDA_HOME, $CUDA_PATH, $CONDA_PREFIX, beside nvcc, /usr/local/cuda, /opt/cuda, the system's
# folders, and the active Python's wheels.
#
# Sets CUDARuntime_FOUND, CUDARuntime_VERSION, CUDARuntime_INCLUDE_DIRS and, if it lies beside the
# headers, CUDARuntime_LIBRARY.

include(FindPackageHandleStandardArgs)
include("${CMAKE_CURRENT_LIST_DIR}/wheels.cmake")

function(ncclpp_find_cuda_runtime)
  set(target_dirs targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
  set(search NAMES cuda_runtime_api.h PATH_SUFFIXES include ${target_dirs})
  find_path(CUDARuntime_INCLUDE_DIR ${search} NO_DEFAULT_PATH
    PATHS ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
          ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT)
  if(NOT CUDARuntime_INCLUDE_DIR)
    find_program(ncclpp_nvcc nvcc NO_CACHE)
    if(ncclpp_nvcc)
      file(REAL_PATH "${ncclpp_nvcc}" ncclpp_nvcc)
      get_filename_component(beside_nvcc "${ncclpp_nvcc}/../.." ABSOLUTE)
    endif()
    find_path(CUDARuntime_INCLUDE_DIR ${search}
      HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX ${beside_nvcc} /usr/local/cuda /opt/cuda)
  endif()
  if(NOT CUDARuntime_INCLUDE_DIR)
    ncclpp_wheel_prefixes(wheels cu13 cuda_runtime)
    find_path(CUDARuntime_INCLUDE_DIR ${search} NO_DEFAULT_PATH PATHS ${wheels})
  endif()
  if(NOT CUDARuntime_INCLUDE_DIR)
    return()
  endif()

  # CUDA 12's wheels spread the toolkit's include folder over several packages.
  set(directories "${CUDARuntime_INCLUDE_DIR}")
  foreach(sibling cuda_nvcc cuda_cccl nvtx)
    get_filename_component(directory "${CUDARuntime_INCLUDE_DIR}/../../${sibling}/include" ABSOLUTE)
    if(IS_DIRECTORY "${directory}")
      list(APPEND directories "${directory}")
    endif()
  endforeach()
  if(IS_DIRECTORY "${CUDARuntime_INCLUDE_DIR}/cccl")
    list(APPEND directories "${CUDARuntime_INCLUDE_DIR}/cccl")
  endif()
  set(CUDARuntime_INCLUDE_DIRS "${directories}" PARENT_SCOPE)
  find_path(CUDARuntime_CRT_DIR crt/host_config.h PATHS ${directories} NO_DEFAULT_PATH)

  file(STRINGS "${CUDARuntime_INCLUDE_DIR}/cuda_runtime_api.h" line REGEX "^#define CUDART_VERSION ")
  string(REGEX MATCH "[0-9]+" code "${line}")
  math(EXPR major "${code} / 1000")
  math(EXPR minor "${code} % 1000 / 10")
  set(CUDARuntime_VERSION "${major}.${minor}" PARENT_SCOPE)

  # Only beside the headers: another installation's library may have another ABI.
  get_filename_component(prefix "${CUDARuntime_INCLUDE_DIR}" DIRECTORY)
  find_library(CUDARuntime_LIBRARY NAMES cudart libcudart.so.${major} NO_DEFAULT_PATH
    PATHS "${prefix}" PATH_SUFFIXES lib64 lib lib/${CMAKE_LIBRARY_ARCHITECTURE})
endfunction()

ncclpp_find_cuda_runtime()
mark_as_advanced(CUDARuntime_INCLUDE_DIR CUDARuntime_CRT_DIR CUDARuntime_LIBRARY)
find_package_handle_standard_args(CUDARuntime
  REQUIRED_VARS CUDARuntime_INCLUDE_DIR CUDARuntime_CRT_DIR VERSION_VAR CUDARuntime_VERSION)
