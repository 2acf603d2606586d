ncclpp_add_suite(core_tests SOURCES errors_test.cpp values_test.cpp api_test.cpp)
