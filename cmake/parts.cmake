# Which of the tests, the examples and the doctor are built. A part that is on only by default is
# left out where a library is missing. One that was asked for is then an error.

# ncclpp_part(<option> <default> <what it builds> <library>...)
function(ncclpp_part option default what)
  set(wanted ${default})
  if(DEFINED ${option})
    set(wanted ${${option}})
  endif()
  if(wanted)
    ncclpp_find_libraries(missing ${ARGN})
  endif()
  if(wanted AND missing AND DEFINED ${option})
    message(FATAL_ERROR "ncclpp cannot build ${what} without ${missing}. Install what is missing, "
      "download it with -DNCCLPP_FETCH=ON, or set -D${option}=OFF.")
  elseif(wanted AND missing)
    ncclpp_leave_out("${what}" "${missing}")
    # Not in the cache, so that the next run looks again.
    set(${option} OFF PARENT_SCOPE)
  else()
    list(JOIN ARGN " and " libraries)
    option(${option} "Build ${what} (needs ${libraries})" ${default})
  endif()
endfunction()

# ncclpp_find_libraries_for(<folder> <variable for what is missing> <what it builds> <library>...)
function(ncclpp_find_libraries_for folder variable what)
  ncclpp_is_selected(selected "${PROJECT_SOURCE_DIR}/${folder}")
  set(missing "")
  if(selected)
    ncclpp_find_libraries(missing ${ARGN})
  endif()
  if(missing)
    ncclpp_leave_out("${what}" "${missing}")
  endif()
  set(${variable} "${missing}" PARENT_SCOPE)
endfunction()

function(ncclpp_leave_out what missing)
  message(STATUS "ncclpp leaves out ${what}, for lack of ${missing}. "
    "Install what is missing, or download it with -DNCCLPP_FETCH=ON.")
endfunction()

ncclpp_part(NCCLPP_BUILD_TESTS ${PROJECT_IS_TOP_LEVEL} "the tests" fmt Catch2)
ncclpp_part(NCCLPP_BUILD_EXAMPLES ${PROJECT_IS_TOP_LEVEL} "the examples and benchmarks" fmt)

# Error messages send people to the doctor, so an installation has it, unless it is only headers.
set(ncclpp_doctor_by_default OFF)
if(NCCLPP_BUILD_EXAMPLES OR (PROJECT_IS_TOP_LEVEL AND NCCLPP_BUILD_SIM))
  set(ncclpp_doctor_by_default ON)
endif()
ncclpp_is_selected(ncclpp_doctor_selected "${PROJECT_SOURCE_DIR}/examples/tools/doctor")
if(ncclpp_doctor_selected)
  ncclpp_part(NCCLPP_BUILD_DOCTOR ${ncclpp_doctor_by_default} "ncclpp-doctor" fmt CLI11)
else()
  set(NCCLPP_BUILD_DOCTOR OFF)
endif()

# These come with the examples, but need more. Each of the variables is empty if nothing is missing.
if(NCCLPP_BUILD_EXAMPLES)
  ncclpp_find_libraries_for(examples/tools/bench ncclpp_bench_lacks ncclpp-bench CLI11 nlohmann_json)
  ncclpp_find_libraries_for(examples/workloads ncclpp_workloads_lack "the workloads" CLI11)
endif()
