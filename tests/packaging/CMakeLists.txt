# Each test takes ncclpp in as a user would, from a project of its own outside the source tree.

list(JOIN ncclpp_vendor_includes ":" vendor_includes)
set(settings
  "SOURCE=${ncclpp_SOURCE_DIR}"
  "PACKAGES=${CMAKE_CURRENT_BINARY_DIR}/packages"
  "VERSION=${PROJECT_VERSION}"
  "CMAKE=${CMAKE_COMMAND}"
  "CPACK=${CMAKE_CPACK_COMMAND}"
  "CMAKE_GENERATOR=${CMAKE_GENERATOR}"
  "CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
  "CXX=${CMAKE_CXX_COMPILER}"
  "CUDA_INCLUDE=${CUDARuntime_INCLUDE_DIR}"
  "NCCL_INCLUDE=${NCCL_INCLUDE_DIR}"
  "CUDART_LIBRARY=${CUDARuntime_LIBRARY}"
  "NCCL_LIBRARY=${NCCL_LIBRARY}"
  "VENDOR_INCLUDES=${vendor_includes}"
  "FMT_DIR=${fmt_DIR}"
  "CLI11_DIR=${CLI11_DIR}"
  "JSON_DIR=${nlohmann_json_DIR}")

function(ncclpp_add_packaging_test script case)
  ncclpp_add_test(packaging.${case} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/${script}" ${case}
    SLOW TIMEOUT 600 ENVIRONMENT ${settings})
  set_tests_properties(packaging.${case} PROPERTIES ${ARGN})
endfunction()

ncclpp_add_packaging_test(routes.sh build_packages FIXTURES_SETUP packages)
foreach(case moved_prefix add_subdirectory fetch_content single_header separate
             separate_single_header nvcc unchanged_build pkg_config tarball deb)
  ncclpp_add_packaging_test(routes.sh ${case} FIXTURES_REQUIRED packages)
endforeach()
foreach(case system_layout cuda_layout conda_layout wheel_layouts nccl_root parent_target
             headers_only refusals)
  ncclpp_add_packaging_test(layouts.sh ${case} FIXTURES_REQUIRED packages)
endforeach()
foreach(case missing_libraries doctor_without_examples recipe_versions)
  ncclpp_add_packaging_test(parts.sh ${case} PROCESSORS 1)
endforeach()
ncclpp_add_packaging_test(example_names.sh example_names FIXTURES_REQUIRED packages)

# Never built here; this puts the consumer's files where editors and clang-tidy find them.
ncclpp_add_objects(packaging_consumer consumer/main.cpp consumer/sum.cpp)
ncclpp_add_objects(packaging_one_buffer consumer/one_buffer.cpp)
set_target_properties(packaging_consumer packaging_one_buffer PROPERTIES EXCLUDE_FROM_ALL ON)
