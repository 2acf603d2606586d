# Not ncclpp_add_example: the doctor must start without libnccl, so it does not link it.
ncclpp_add_objects(ncclpp-doctor_objects main.cpp command_line.cpp worker.cpp)

if(CUDARuntime_LIBRARY)
  add_executable(ncclpp-doctor)
  target_link_libraries(ncclpp-doctor PRIVATE ncclpp-doctor_objects ncclpp::loaded)
  set_target_properties(ncclpp-doctor PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  if(NCCL_LIBRARY)
    # It finds the NCCL of this build, unless LD_LIBRARY_PATH offers another.
    cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
    set_target_properties(ncclpp-doctor PROPERTIES
      BUILD_RPATH "${nccl_folder}" INSTALL_RPATH "${nccl_folder}")
  endif()
  if(NCCLPP_INSTALL)
    install(TARGETS ncclpp-doctor RUNTIME COMPONENT tools)
  endif()
endif()

if(TARGET ncclpp_sim)
  add_executable(ncclpp-doctor_sim)
  target_link_libraries(ncclpp-doctor_sim PRIVATE ncclpp-doctor_objects ncclpp_sim)
endif()
