cmake_minimum_required(VERSION 3.21)
project(consumer CXX)

if(ROUTE STREQUAL "find_package")
  find_package(ncclpp 0.1 REQUIRED COMPONENTS sim fmt)
elseif(ROUTE STREQUAL "add_subdirectory")
  add_subdirectory("${FROM}" ncclpp)
elseif(ROUTE STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(ncclpp GIT_REPOSITORY "${FROM}" GIT_TAG release)
  FetchContent_MakeAvailable(ncclpp)
endif()

if(NOT SOURCES)
  set(SOURCES main.cpp sum.cpp)
endif()
add_library(program OBJECT ${SOURCES})
set_target_properties(program PROPERTIES UNITY_BUILD ON)
target_link_libraries(program PUBLIC ncclpp::fmt)

add_executable(simulated)
target_link_libraries(simulated PRIVATE program ncclpp::sim)

# The cache says whether this machine has the libraries. It may well have no GPU to run them on.
if(NCCL_LIBRARY AND CUDARuntime_LIBRARY)
  add_executable(real)
  target_link_libraries(real PRIVATE program ncclpp::ncclpp)
endif()
