cmake_minimum_required(VERSION 3.21)
project(layout CXX)

if(PARENT_TARGET)
  add_library(${PARENT_TARGET} SHARED IMPORTED)
  set_target_properties(${PARENT_TARGET} PROPERTIES
    IMPORTED_LOCATION "${PARENT_PREFIX}/lib/libnccl.so.2"
    INTERFACE_INCLUDE_DIRECTORIES "${PARENT_PREFIX}/include")
endif()

if(PARENT_CUDART)
  add_library(${PARENT_CUDART} SHARED IMPORTED)
  set_target_properties(${PARENT_CUDART} PROPERTIES
    IMPORTED_LOCATION "${PARENT_PREFIX}/lib/libcudart.so.12"
    INTERFACE_INCLUDE_DIRECTORIES "${PARENT_PREFIX}/include")
endif()

if(FROM)
  add_subdirectory("${FROM}" ncclpp)
else()
  find_package(ncclpp REQUIRED COMPONENTS ${COMPONENTS})
  find_package(ncclpp REQUIRED COMPONENTS ${COMPONENTS})  # as two dependencies of one project do
endif()

if(NOT FIND_ONLY)
  file(WRITE "${PROJECT_BINARY_DIR}/which.cpp" [[
    #include <cuda_runtime_api.h>
    #include <nccl.h>
    #include <stdio.h>
    #include <ncclpp/detail/base/config.hpp>
    extern "C" const char* cuda_copy();
    extern "C" const char* nccl_copy();
    int main() {
      printf("CUDA %s %s", CUDA_COPY, cuda_copy());
    #ifdef LINKED
      printf(", NCCL %s %s", NCCL_COPY, nccl_copy());
    #endif
    }
  ]])
  add_link_options(LINKER:--no-as-needed)
  add_executable(linked "${PROJECT_BINARY_DIR}/which.cpp")
  target_compile_definitions(linked PRIVATE LINKED)
  target_link_libraries(linked PRIVATE ncclpp::ncclpp)
  add_executable(loaded "${PROJECT_BINARY_DIR}/which.cpp")
  target_link_libraries(loaded PRIVATE ncclpp::loaded)
endif()
