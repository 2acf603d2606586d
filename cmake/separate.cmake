# ncclpp::separate compiles ncclpp's function bodies once, instead of in each file that includes it.
# It is built in the project that uses it, so that it has that project's flags, CUDA and NCCL.
if(NOT TARGET ncclpp::separate)
  add_library(ncclpp_separate STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/separate.cpp")
  target_link_libraries(ncclpp_separate PUBLIC ncclpp::headers)
  target_compile_definitions(ncclpp_separate PUBLIC NCCLPP_SEPARATE_COMPILATION)
  # Without the option, position-independent code would not inline the call path.
  set_target_properties(ncclpp_separate PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(ncclpp_separate PRIVATE -fno-semantic-interposition)
  add_library(ncclpp::separate ALIAS ncclpp_separate)
endif()
