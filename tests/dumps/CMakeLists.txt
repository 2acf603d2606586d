ncclpp_find_libraries(missing nlohmann_json)
if(missing)
  ncclpp_add_test(dumps
    COMMAND sh -c "echo 'SKIPPED: needs nlohmann/json' && exit ${ncclpp_skip_status}")
  return()
endif()

set(sources writing_test.cpp)
# The doctor's targets are made after the tests, so only generator expressions can ask for them.
if(NCCLPP_BUILD_DOCTOR)
  list(APPEND sources joining_test.cpp)
  set(doctor DEFINITIONS DOCTOR_SIM="$<TARGET_FILE:ncclpp-doctor_sim>" DEPENDS ncclpp-doctor_sim)

  find_package(Python3 3.9 COMPONENTS Interpreter)
  set(command "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/files_test.py")
  if(NOT Python3_FOUND)
    set(command sh -c "echo 'SKIPPED: needs Python 3.9' && exit ${ncclpp_skip_status}")
  endif()
  ncclpp_add_test(dumps.files COMMAND ${command}
    ENVIRONMENT "DOCTOR=$<TARGET_FILE:ncclpp-doctor_sim>")

  ncclpp_add_test(dumps.without_json SLOW COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/without_json.sh"
    ENVIRONMENT "SOURCE=${ncclpp_SOURCE_DIR}" "CMAKE=${CMAKE_COMMAND}" "CXX=${CMAKE_CXX_COMPILER}"
                "CMAKE_GENERATOR=${CMAKE_GENERATOR}" "FMT_DIR=${fmt_DIR}" "JSON_DIR=${nlohmann_json_DIR}"
                "CLI11_DIR=${CLI11_DIR}"
                "CUDA_INCLUDE=${CUDARuntime_INCLUDE_DIR}" "NCCL_INCLUDE=${NCCL_INCLUDE_DIR}")
endif()

ncclpp_add_suite(dump_tests SOURCES ${sources} LIBRARIES nlohmann_json::nlohmann_json ${doctor})
