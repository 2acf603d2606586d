add_library(ncclpp_test_support STATIC environment.cpp main.cpp process.cpp ranks.cpp)
set_target_properties(ncclpp_test_support PROPERTIES UNITY_BUILD ON)
target_include_directories(ncclpp_test_support PUBLIC "${ncclpp_SOURCE_DIR}/tests")
target_link_libraries(ncclpp_test_support PUBLIC Catch2::Catch2 Threads::Threads)

# The one object in which a suite's two programs differ.
foreach(backend sim gpu)
  add_library(ncclpp_test_on_${backend} OBJECT backend.cpp)
  target_compile_definitions(ncclpp_test_on_${backend} PRIVATE NCCLPP_TEST_BACKEND="${backend}")
endforeach()

ncclpp_add_suite(support_tests SOURCES support_test.cpp)
