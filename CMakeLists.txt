cmake_minimum_required(VERSION 3.21...4.0)

include(cmake/version.cmake)
project(ncclpp
  VERSION ${ncclpp_header_version}
  DESCRIPTION "Checked C++17 collectives over NCCL and CUDA, with deadlines"
  LANGUAGES CXX)

option(NCCLPP_BUILD_SIM "Build ncclpp::sim, which runs programs without a GPU" ${PROJECT_IS_TOP_LEVEL})
option(NCCLPP_INSTALL "Add ncclpp's install rules" ${PROJECT_IS_TOP_LEVEL})
option(NCCLPP_FETCH "Download what is missing of CUDA, NCCL and the other libraries" OFF)
option(NCCLPP_WERROR "Treat warnings in ncclpp's own targets as errors" OFF)
option(NCCLPP_PRECOMPILE "Precompile the headers of the test suites, with clang and no GPU" OFF)
set(NCCLPP_GPU AUTO CACHE STRING "Run tests on a real GPU: AUTO, ON or OFF")
set(NCCLPP_ONLY "" CACHE STRING "Build only these folders, such as tests/cuda;examples/tools/bench")

include(GNUInstallDirs)
include(cmake/fetch.cmake)
include(cmake/dependencies.cmake)
if(ncclpp_missing_headers)
  message(FATAL_ERROR "${ncclpp_missing_headers}")
endif()
include(cmake/selection.cmake)
include(cmake/parts.cmake)

# ncclpp::headers leaves open who implements CUDA and NCCL: the vendor or the simulator.
add_library(ncclpp_headers INTERFACE)
target_include_directories(ncclpp_headers INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(ncclpp_headers INTERFACE cxx_std_17)
target_link_libraries(ncclpp_headers INTERFACE ncclpp::vendor_headers Threads::Threads ${CMAKE_DL_LIBS})
add_library(ncclpp::headers ALIAS ncclpp_headers)

# ncclpp::loaded is for loaded_api: the program starts on a machine without libnccl.
add_library(ncclpp_loaded INTERFACE)
target_link_libraries(ncclpp_loaded INTERFACE ncclpp_headers ncclpp::cudart)
add_library(ncclpp::loaded ALIAS ncclpp_loaded)

add_library(ncclpp INTERFACE)
target_link_libraries(ncclpp INTERFACE ncclpp_loaded ncclpp::nccl)
add_library(ncclpp::ncclpp ALIAS ncclpp)

if(NOT TARGET fmt::fmt)
  find_package(fmt 9.1 CONFIG QUIET)
endif()
add_library(ncclpp_fmt INTERFACE)
target_link_libraries(ncclpp_fmt INTERFACE ncclpp_headers fmt::fmt)
add_library(ncclpp::fmt ALIAS ncclpp_fmt)

if(NCCLPP_BUILD_TESTS)
  enable_testing()
endif()

include(cmake/own_targets.cmake)
include(cmake/separate.cmake)
include(cmake/suites.cmake)
include(cmake/examples.cmake)

if(NCCLPP_BUILD_SIM OR NCCLPP_BUILD_TESTS)
  add_subdirectory(tests)
endif()
if(NCCLPP_BUILD_EXAMPLES)
  add_subdirectory(examples)
elseif(NCCLPP_BUILD_DOCTOR)
  add_subdirectory(examples/tools)
endif()
if(NCCLPP_INSTALL)
  include(cmake/install.cmake)
endif()
