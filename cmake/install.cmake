# The CMake package, the pkg-config files, and CPack's tarball and .deb.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ncclpp")
set(generated "${PROJECT_BINARY_DIR}/package")

install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set_target_properties(ncclpp_headers PROPERTIES EXPORT_NAME headers)
set_target_properties(ncclpp_loaded PROPERTIES EXPORT_NAME loaded)
install(TARGETS ncclpp ncclpp_headers ncclpp_loaded EXPORT ncclpp-targets)
install(EXPORT ncclpp-targets NAMESPACE ncclpp:: DESTINATION "${package_dir}")

if(NCCLPP_BUILD_SIM)
  set_target_properties(ncclpp_sim PROPERTIES EXPORT_NAME sim)
  install(DIRECTORY tests/sim/include/ TYPE INCLUDE)
  install(TARGETS ncclpp_sim EXPORT ncclpp-sim-targets)
  install(DIRECTORY "$<TARGET_FILE_DIR:ncclpp_sim>/ncclpp-sim" TYPE LIB)
  install(EXPORT ncclpp-sim-targets NAMESPACE ncclpp:: DESTINATION "${package_dir}")
endif()

string(REGEX MATCH "^[0-9]+" cuda_major "${ncclpp_cuda_version}")
configure_file(cmake/ncclpp-config.cmake.in "${generated}/ncclpp-config.cmake" @ONLY)
# A program written against one release builds with every later one, whatever its major version.
write_basic_package_version_file("${generated}/ncclpp-config-version.cmake"
  COMPATIBILITY AnyNewerVersion)
install(FILES "${generated}/ncclpp-config.cmake" "${generated}/ncclpp-config-version.cmake"
  cmake/dependencies.cmake cmake/FindCUDARuntime.cmake cmake/FindNCCL.cmake cmake/wheels.cmake
  cmake/separate.cmake cmake/separate.cpp
  DESTINATION "${package_dir}")

# pkg-config cannot search, so these files name the CUDA and NCCL of this build, in variables that
# --define-variable overrides.
function(ncclpp_install_pkg_config name libs)
  set(pkgconfig_dir "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
  file(RELATIVE_PATH to_includes "${pkgconfig_dir}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  list(TRANSFORM ncclpp_vendor_includes PREPEND "-I" OUTPUT_VARIABLE vendor_cflags)
  list(JOIN vendor_cflags " " vendor_cflags)
  configure_file(cmake/ncclpp.pc.in "${generated}/${name}.pc" @ONLY)
  install(FILES "${generated}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()

if(CUDARuntime_INCLUDE_DIR AND NCCL_INCLUDE_DIR)
  set(vendor_libs "")
  foreach(library IN ITEMS "${NCCL_LIBRARY}" "${CUDARuntime_LIBRARY}")
    if(library)
      cmake_path(GET library PARENT_PATH folder)
      cmake_path(GET library FILENAME file)
      list(APPEND vendor_libs "-L${folder} -l:${file}")
    endif()
  endforeach()
  list(JOIN vendor_libs " " vendor_libs)
  ncclpp_install_pkg_config(ncclpp "\${vendor_libs}")
  if(NCCLPP_BUILD_SIM)
    ncclpp_install_pkg_config(ncclpp-sim "-L\${libdir}/ncclpp-sim -L\${libdir} -lncclpp_sim")
  endif()
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  find_program(NCCLPP_DPKG_SHLIBDEPS dpkg-shlibdeps)
  if(NCCLPP_DPKG_SHLIBDEPS)
    list(APPEND CPACK_GENERATOR DEB)
  endif()
  set(CPACK_PACKAGE_CONTACT "The ncclpp authors")
  set(CPACK_PACKAGE_VENDOR "The ncclpp authors")
  set(CPACK_PACKAGE_DESCRIPTION "Headers, CMake and pkg-config files, and a simulator of CUDA and NCCL.")
  if(TARGET ncclpp-doctor)
    string(APPEND CPACK_PACKAGE_DESCRIPTION " ncclpp-doctor checks nodes and reads dumps.")
  else()
    set(CPACK_PRE_BUILD_SCRIPTS "${generated}/no_doctor.cmake")
    file(WRITE "${CPACK_PRE_BUILD_SCRIPTS}" [[
if(CPACK_INSTALL_CMAKE_PROJECTS)
  message(WARNING "This package lacks ncclpp-doctor, which error messages send people to. "
    "Configure with -DNCCLPP_BUILD_DOCTOR=ON.")
endif()
]])
  endif()
  set(CPACK_PACKAGE_FILE_NAME "ncclpp-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  # Only suggested: CUDA and NCCL as often come from a wheel, conda or a module system.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libnccl-dev, libfmt-dev")
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/;^${PROJECT_SOURCE_DIR}/build")
  include(CPack)
endif()
