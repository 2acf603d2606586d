# ncclpp::separate compiles ncclpp's function bodies once, instead of in each file that includes it.
# It is built in the project that uses it, so that it has that project's flags, CUDA and NCCL.
if(NOT TARGET ncclpp::separate)
  add_library(ncclpp_separate STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/separate.cpp")
  target_link_libraries(ncclpp_separate PUBLIC ncclpp::headers)
  target_compile_definitions(ncclpp_separate PUBLIC NCCLPP_SEPARATE_COMPILATION)
  # Each shared library that links it keeps a copy of its own, as it would of inline code.
  set_target_properties(ncclpp_separate PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  add_library(ncclpp::separate ALIAS ncclpp_separate)
endif()
