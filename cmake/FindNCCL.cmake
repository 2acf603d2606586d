# Finds NCCL, and accepts headers without a library.
#
# Looks, in order, in: NCCL_ROOT, $NCCL_ROOT, $NCCL_HOME, CMAKE_PREFIX_PATH, $CONDA_PREFIX, CUDA's
# folder, the system's folders, and the active Python's wheels.
#
# Sets NCCL_FOUND, NCCL_VERSION, NCCL_INCLUDE_DIR and, if it lies beside the header, NCCL_LIBRARY.

include(FindPackageHandleStandardArgs)
include("${CMAKE_CURRENT_LIST_DIR}/wheels.cmake")

function(ncclpp_find_nccl)
  # A source build of NCCL leaves its results under build/.
  set(search NAMES nccl.h PATH_SUFFIXES include build/include)
  find_path(NCCL_INCLUDE_DIR ${search} NO_DEFAULT_PATH PATHS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME)
  if(NOT NCCL_INCLUDE_DIR AND (NCCL_ROOT OR NOT "$ENV{NCCL_ROOT}" STREQUAL ""))
    return()  # Taking another NCCL than the one asked for would hide the mistake.
  endif()
  find_path(NCCL_INCLUDE_DIR ${search} HINTS ENV CONDA_PREFIX ${CUDARuntime_INCLUDE_DIR})
  if(NOT NCCL_INCLUDE_DIR)
    ncclpp_wheel_prefixes(wheels nccl)
    find_path(NCCL_INCLUDE_DIR ${search} NO_DEFAULT_PATH PATHS ${wheels})
  endif()
  if(NOT NCCL_INCLUDE_DIR)
    return()
  endif()

  file(STRINGS "${NCCL_INCLUDE_DIR}/nccl.h" lines REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" parts "${lines}")
  list(JOIN parts . version)
  set(NCCL_VERSION "${version}" PARENT_SCOPE)

  # Wheels have no libnccl.so link.
  get_filename_component(prefix "${NCCL_INCLUDE_DIR}" DIRECTORY)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NO_DEFAULT_PATH
    PATHS "${prefix}" PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE})
endfunction()

ncclpp_find_nccl()
mark_as_advanced(NCCL_INCLUDE_DIR NCCL_LIBRARY)
find_package_handle_standard_args(NCCL REQUIRED_VARS NCCL_INCLUDE_DIR VERSION_VAR NCCL_VERSION)
