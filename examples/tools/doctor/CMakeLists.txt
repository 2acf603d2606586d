# Not ncclpp_add_example: the doctor must start without libnccl, so it does not link it.
# Nor may it need libfmt, on a machine that got it from a binary package.
add_compile_definitions(FMT_HEADER_ONLY)
ncclpp_add_objects(ncclpp-doctor_objects main.cpp command_line.cpp worker.cpp)
target_link_libraries(ncclpp-doctor_objects PUBLIC ncclpp_flags)

ncclpp_find_libraries(missing nlohmann_json)
if(NOT missing)
  set(sources command diagnosis differences folder parse report_json report_text report_trace
    waiting worlds)
  list(TRANSFORM sources REPLACE ".+" "dumps/\\0.cpp")
  ncclpp_add_objects(ncclpp-doctor_dumps HEADER_ONLY ${sources})
  target_link_libraries(ncclpp-doctor_dumps PRIVATE nlohmann_json::nlohmann_json)
  target_link_libraries(ncclpp-doctor_objects INTERFACE $<TARGET_OBJECTS:ncclpp-doctor_dumps>)
  target_compile_definitions(ncclpp-doctor_objects PRIVATE DOCTOR_READS_DUMPS)
else()
  message(STATUS "ncclpp-doctor is built without --dumps, which needs nlohmann/json 3.9 or later. "
    "Install it, or download it with -DNCCLPP_FETCH=ON.")
endif()

if(CUDARuntime_LIBRARY)
  add_executable(ncclpp-doctor)
  target_link_libraries(ncclpp-doctor PRIVATE ncclpp-doctor_objects ncclpp::loaded)
  target_link_options(ncclpp-doctor PRIVATE LINKER:--as-needed)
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
else()
  message(STATUS "ncclpp leaves out ncclpp-doctor, for lack of libcudart. Set CUDAToolkit_ROOT.")
endif()

if(TARGET ncclpp_sim)
  add_executable(ncclpp-doctor_sim)
  target_link_libraries(ncclpp-doctor_sim PRIVATE ncclpp-doctor_objects ncclpp_sim)
endif()
