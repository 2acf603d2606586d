ncclpp_add_suite(base_tests SOURCES errors_test.cpp values_test.cpp api_test.cpp)
