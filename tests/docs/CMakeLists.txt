# Runs the manual: one test for each page that has code. See docs/contributing.md.
find_package(Python3 3.9 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  ncclpp_add_test(docs COMMAND sh -c "echo 'SKIPPED: it needs Python 3.9'; exit 77")
  return()
endif()
set(here "${CMAKE_CURRENT_SOURCE_DIR}")
set(python "${Python3_EXECUTABLE}" -B)
file(GLOB_RECURSE pages CONFIGURE_DEPENDS "${ncclpp_SOURCE_DIR}/docs/*.md")
list(APPEND pages "${ncclpp_SOURCE_DIR}/README.md")

# All C++ blocks are one translation unit. clang-tidy cannot read it before it is generated.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
add_custom_command(OUTPUT examples.inc COMMAND ${python} "${here}/extract.py" examples.inc
  DEPENDS ${pages} extract.py manual.py VERBATIM)
add_executable(manual_examples runner.cpp examples.inc)
target_include_directories(manual_examples PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(manual_examples PRIVATE ncclpp::separate ncclpp_sim)
# An example may index with a rank, and may make something only to show how.
target_compile_options(manual_examples PRIVATE -Wno-sign-conversion -Wno-unused-variable)

# The tutorial makes a project of its own, with this build's compiler, CUDA, NCCL and objects.
cmake_path(GET CMAKE_COMMAND PARENT_PATH cmake_folder)
set(settings
  "PATH=${cmake_folder}:$ENV{PATH}"
  "CMAKE_GENERATOR=${CMAKE_GENERATOR}"
  "CXX=${CMAKE_CXX_COMPILER}"
  "LDFLAGS=${CMAKE_CXX_FLAGS} ${CMAKE_EXE_LINKER_FLAGS}"
  "CUDA_HOME=${CUDARuntime_INCLUDE_DIR}/.."
  "NCCL_HOME=${NCCL_INCLUDE_DIR}/.."
  "CMAKE_CXX_COMPILER_LAUNCHER=${here}/reuse_objects.sh"
  "OBJECTS=$<JOIN:$<TARGET_OBJECTS:ncclpp_sim>,:>:$<TARGET_OBJECTS:ncclpp_separate>")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  file(STRINGS "${page}" fences REGEX "^ *```")
  if(NOT fences)
    continue()
  endif()
  file(RELATIVE_PATH page "${ncclpp_SOURCE_DIR}" "${page}")
  string(REGEX REPLACE "^(docs/)?(.*)\\.md$" "docs.\\2" name "${page}")
  ncclpp_add_test(${name} TIMEOUT 600 ENVIRONMENT ${settings}
    COMMAND ${python} "${here}/run_page.py" ${page} $<TARGET_FILE_DIR:manual_examples>)
endforeach()
ncclpp_add_test(docs.reference_and_links COMMAND ${python} "${here}/pages_test.py")
