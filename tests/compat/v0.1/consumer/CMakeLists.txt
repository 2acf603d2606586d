# A project written for 0.1 that names every target. tests/packaging builds and runs whole programs.
cmake_minimum_required(VERSION 3.21)
project(consumer CXX)

if(FROM)
  add_subdirectory("${FROM}" ncclpp)
else()
  find_package(ncclpp ${VERSION} REQUIRED COMPONENTS loaded separate fmt)
  message(STATUS "Found ncclpp ${ncclpp_VERSION}.")
endif()
foreach(name IN ITEMS ncclpp loaded headers separate fmt)
  if(NOT TARGET ncclpp::${name})
    message(FATAL_ERROR "There is no ncclpp::${name}")
  endif()
endforeach()

file(WRITE "${PROJECT_BINARY_DIR}/main.cpp" [[
  #include <cuda_runtime_api.h>
  #include <nccl.h>
  #include <ncclpp/core/config.hpp>
  static_assert(__cplusplus >= 201703L && NCCLPP_VERSION_MAJOR >= 0);
  int main() {}
]])

# ncclpp::headers gives the include folders and C++17, and links neither CUDA nor NCCL.
set(CMAKE_CXX_STANDARD 14)
add_executable(on_headers "${PROJECT_BINARY_DIR}/main.cpp")
target_link_libraries(on_headers PRIVATE ncclpp::headers)
target_link_options(on_headers PRIVATE LINKER:--no-as-needed)

# A static library that links ncclpp::separate is exported together with ncclpp_separate.
if(NOT FROM OR NCCLPP_INSTALL)
  add_library(exported STATIC EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/main.cpp")
  target_link_libraries(exported PRIVATE ncclpp::separate ncclpp::headers)
  install(TARGETS exported ncclpp_separate EXPORT consumer COMPONENT consumer EXCLUDE_FROM_ALL)
  install(EXPORT consumer DESTINATION lib/cmake/consumer COMPONENT consumer EXCLUDE_FROM_ALL)
endif()
