if(TARGET CLI11::CLI11)
  # The workloads use it too.
  add_library(ncclpp_flags STATIC EXCLUDE_FROM_ALL flags.cpp)
  target_link_libraries(ncclpp_flags PRIVATE CLI11::CLI11)
endif()

# Each folder is a tool, which NCCLPP_ONLY can select alone.
if(NCCLPP_BUILD_DOCTOR)
  add_subdirectory(doctor)
endif()
if(NCCLPP_BUILD_EXAMPLES)
  ncclpp_add_subfolders(doctor)
endif()
