# ncclpp_add_example(<name> SOURCES [HEADER_ONLY] <file>... [LIBRARIES <target>...] [INSTALL])
#
# Compiles the sources once, as <name>_objects, and links them as <name> where CUDA's and NCCL's
# libraries exist, and as <name>_sim where the simulator is built. INSTALL installs <name>.
function(ncclpp_add_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "INSTALL" "" "SOURCES;LIBRARIES")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES)
    message(FATAL_ERROR "ncclpp_add_example(${name}): see cmake/examples.cmake for the arguments")
  endif()
  ncclpp_add_objects(${name}_objects ${arg_SOURCES})
  target_link_libraries(${name}_objects PUBLIC ${arg_LIBRARIES})

  if(NOT ncclpp_missing_libraries)
    add_executable(${name})
    target_link_libraries(${name} PRIVATE ${name}_objects ncclpp::ncclpp)
    if(arg_INSTALL AND NCCLPP_INSTALL)
      # CUDA and NCCL often live outside the loader's path.
      set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
      install(TARGETS ${name} RUNTIME COMPONENT tools)
    endif()
  endif()
  if(TARGET ncclpp_sim)
    add_executable(${name}_sim)
    target_link_libraries(${name}_sim PRIVATE ${name}_objects ncclpp_sim)
  endif()
endfunction()
