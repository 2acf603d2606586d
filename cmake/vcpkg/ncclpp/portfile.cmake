# An overlay port, which builds the checkout that it lies in. CUDA and NCCL come from the machine:
# vcpkg's ports of them install neither, and would refuse a CUDA without nvcc.
get_filename_component(SOURCE_PATH "${CURRENT_PORT_DIR}/../../.." ABSOLUTE)

# Debug builds link the same simulator.
set(VCPKG_BUILD_TYPE release)
set(VCPKG_POLICY_MISMATCHED_NUMBER_OF_BINARIES enabled)

vcpkg_check_features(OUT_FEATURE_OPTIONS features
  FEATURES doctor NCCLPP_BUILD_DOCTOR sim NCCLPP_BUILD_SIM)
vcpkg_cmake_configure(SOURCE_PATH "${SOURCE_PATH}"
  OPTIONS -DNCCLPP_BUILD_TESTS=OFF -DNCCLPP_BUILD_EXAMPLES=OFF ${features})
vcpkg_cmake_install()
vcpkg_cmake_config_fixup(CONFIG_PATH lib/cmake/ncclpp)
vcpkg_fixup_pkgconfig()
if("doctor" IN_LIST FEATURES)
  vcpkg_copy_tools(TOOL_NAMES ncclpp-doctor AUTO_CLEAN)
endif()

file(REMOVE_RECURSE "${CURRENT_PACKAGES_DIR}/share/doc" "${CURRENT_PACKAGES_DIR}/lib/cmake")
file(INSTALL "${CURRENT_PORT_DIR}/usage" DESTINATION "${CURRENT_PACKAGES_DIR}/share/${PORT}")
vcpkg_install_copyright(FILE_LIST "${SOURCE_PATH}/LICENSE")
