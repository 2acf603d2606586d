add_library(ncclpp_test_support STATIC environment.cpp main.cpp process.cpp ranks.cpp)
set_target_properties(ncclpp_test_support PROPERTIES UNITY_BUILD ON)
target_include_directories(ncclpp_test_support PUBLIC "${ncclpp_SOURCE_DIR}/tests")
target_link_libraries(ncclpp_test_support PUBLIC Catch2::Catch2 Threads::Threads)

# The one object in which a suite's two programs differ.
foreach(backend sim gpu)
  add_library(ncclpp_test_on_${backend} OBJECT backend.cpp)
  target_compile_definitions(ncclpp_test_on_${backend} PRIVATE NCCLPP_TEST_BACKEND="${backend}")
endforeach()

# clang can put the code of a precompiled header's inline functions into one object, so that the
# suites neither parse nor compile them again.
if(NCCLPP_PRECOMPILE AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND NOT ncclpp_has_gpu)
  add_library(ncclpp_test_precompiled STATIC precompiled.cpp)
  target_link_libraries(ncclpp_test_precompiled PUBLIC ncclpp_test_support ncclpp::fmt ncclpp::separate)
  target_precompile_headers(ncclpp_test_precompiled PRIVATE precompiled.hpp)
  target_compile_options(ncclpp_test_precompiled PRIVATE -fpch-codegen)
  # Some of the functions that nobody calls would not link.
  target_link_options(ncclpp_test_precompiled INTERFACE LINKER:--gc-sections)
  set_source_files_properties(precompiled.cpp PROPERTIES COMPILE_FLAGS "-Xclang -building-pch-with-obj")
endif()

ncclpp_add_suite(support_tests SOURCES support_test.cpp)
