# With NCCLPP_FETCH, puts what this machine lacks under NCCLPP_FETCH_DIR. It needs no root, and
# touches the network only for what is missing.

set(NCCLPP_FETCH_DIR "${PROJECT_BINARY_DIR}/deps" CACHE PATH "Where NCCLPP_FETCH puts its downloads")

# Runs an installer, unless it has already filled <folder>. Sets `fetched`.
function(ncclpp_fetch_into folder)
  if(NOT EXISTS "${folder}/.complete")
    message(STATUS "Downloading into ${folder}")
    file(REMOVE_RECURSE "${folder}")
    execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(NOT status EQUAL 0)
      list(JOIN ARGN " " command)
      message(STATUS "Failed (${status}): ${command}\n${log}")
      set(fetched OFF PARENT_SCOPE)
      return()
    endif()
    file(TOUCH "${folder}/.complete")
  endif()
  set(fetched ON PARENT_SCOPE)
endfunction()

# Takes CUDA and NCCL from NVIDIA's wheels where they are missing, and points the search at them.
function(ncclpp_fetch_vendors)
  set(CMAKE_MODULE_PATH "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  set(pip python3 -m pip install --no-deps --only-binary :all: --target)

  find_package(CUDARuntime 12.0 MODULE QUIET)
  if(NOT CUDARuntime_FOUND AND NOT CUDAToolkit_ROOT)
    # CUDA 12, because more drivers can run it.
    set(folder "${NCCLPP_FETCH_DIR}/cuda")
    ncclpp_fetch_into("${folder}" ${pip} "${folder}" nvidia-cuda-runtime-cu12==12.9.79
      nvidia-cuda-nvcc-cu12==12.9.86 nvidia-cuda-cccl-cu12==12.9.27 nvidia-nvtx-cu12==12.9.79)
    foreach(stale INCLUDE_DIR CRT_DIR LIBRARY)
      unset(CUDARuntime_${stale} CACHE)
    endforeach()
    set(CUDAToolkit_ROOT "${folder}/nvidia/cuda_runtime")
    find_package(CUDARuntime 12.0 MODULE QUIET)
  endif()

  find_package(NCCL 2.19 MODULE QUIET)
  if(CUDARuntime_FOUND AND NOT NCCL_FOUND AND NOT NCCL_ROOT AND "$ENV{NCCL_ROOT}" STREQUAL "")
    string(REGEX MATCH "^[0-9]+" cuda_major "${CUDARuntime_VERSION}")
    set(folder "${NCCLPP_FETCH_DIR}/nccl-cu${cuda_major}")
    ncclpp_fetch_into("${folder}" ${pip} "${folder}" nvidia-nccl-cu${cuda_major}==2.28.9)
    unset(NCCL_INCLUDE_DIR CACHE)
    unset(NCCL_LIBRARY CACHE)
    set(NCCL_ROOT "${folder}/nvidia/nccl")
    find_package(NCCL 2.19 MODULE QUIET)
  endif()
endfunction()

# Finds a CMake package. With NCCLPP_FETCH, falls back on conda-forge's build of <conda version>.
# It is a macro, so that the caller sees <package>_FOUND.
macro(ncclpp_find_or_download package version conda_version)
  find_package(${package} ${version} CONFIG QUIET)
  string(TOLOWER ${package} name)
  if(NOT ${package}_FOUND AND NCCLPP_FETCH)
    find_program(conda NAMES micromamba mamba conda NO_CACHE)
    if(conda)
      # Without its dependencies, so that conda's libstdc++ does not displace the compiler's.
      set(folder "${NCCLPP_FETCH_DIR}/${name}")
      ncclpp_fetch_into("${folder}" "${conda}" create --yes --prefix "${folder}" --no-deps
        --override-channels --channel conda-forge ${name}=${conda_version})
      find_package(${package} ${version} CONFIG QUIET PATHS "${folder}" NO_DEFAULT_PATH)
    endif()
  endif()
endmacro()

# ncclpp_find_headers(<package> <least version> <version to download> <git repository>)
#
# Defines <package>::<package> for a header-only library, if it can. Only tools need these, so a
# download that fails must not stop the build, as FetchContent's would.
function(ncclpp_find_headers package least version repository)
  if(CMAKE_DISABLE_FIND_PACKAGE_${package})
    return()
  endif()
  ncclpp_find_or_download(${package} ${least} ${version})
  if(${package}_FOUND OR NOT NCCLPP_FETCH)
    return()
  endif()
  set(folder "${NCCLPP_FETCH_DIR}/${name}_source")
  ncclpp_fetch_into("${folder}" git clone --quiet --depth 1 --branch v${version} ${repository} "${folder}")
  if(fetched)
    add_library(${package}::${package} INTERFACE IMPORTED)
    target_include_directories(${package}::${package} INTERFACE "${folder}/include")
  endif()
endfunction()

# ncclpp_find_compiled(<package> <version> <git repository> <git tag>)
#
# Finds a CMake package. With NCCLPP_FETCH, falls back on conda-forge's build and then on its source.
function(ncclpp_find_compiled package version repository tag)
  ncclpp_find_or_download(${package} ${version} ${version})
  if(NOT ${package}_FOUND AND NCCLPP_FETCH)
    include(FetchContent)
    set(CMAKE_POSITION_INDEPENDENT_CODE ON)
    set(FMT_INSTALL OFF)
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${name})
    # Our warnings are not for its headers.
    get_target_property(includes ${package} INTERFACE_INCLUDE_DIRECTORIES)
    set_target_properties(${package} PROPERTIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "${includes}")
  endif()
endfunction()

# ncclpp_find_libraries(<variable> <package>...)
#
# Defines <package>::<package> in this folder for each of the packages below, and names in
# <variable> those that cannot be had.
function(ncclpp_find_libraries variable)
  set(fmt compiled 9.1 https://github.com/fmtlib/fmt.git 9.1.0)
  set(Catch2 compiled 3.4 https://github.com/catchorg/Catch2.git v3.4.0)
  set(CLI11 headers 2.1 2.3.2 https://github.com/CLIUtils/CLI11.git)
  set(nlohmann_json headers 3.9 3.11.2 https://github.com/nlohmann/json.git)

  set(missing "")
  foreach(package IN LISTS ARGN)
    list(POP_FRONT ${package} kind least)
    get_property(tried DIRECTORY PROPERTY ncclpp_looked_for_${package})
    set_property(DIRECTORY PROPERTY ncclpp_looked_for_${package} ON)
    if(NOT TARGET ${package}::${package} AND NOT tried)
      cmake_language(CALL ncclpp_find_${kind} ${package} ${least} ${${package}})
    endif()
    if(NOT TARGET ${package}::${package})
      list(APPEND missing "${package} ${least} or later")
    endif()
  endforeach()
  list(JOIN missing " and " missing)
  set(${variable} "${missing}" PARENT_SCOPE)
endfunction()

if(NCCLPP_FETCH)
  ncclpp_fetch_vendors()
endif()
