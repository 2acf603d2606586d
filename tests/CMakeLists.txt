# The simulator is also a product, so it builds without the tests.
add_subdirectory(sim)
if(NOT TARGET ncclpp::sim)
  add_library(ncclpp::sim ALIAS ncclpp_sim)
endif()

if(NCCLPP_BUILD_TESTS)
  add_subdirectory(support)
  add_subdirectory(sim/tests)
  ncclpp_add_subfolders(sim support)
endif()
