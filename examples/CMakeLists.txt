# Each file here is a small program and a test. Each folder is a tool with its own CMakeLists.txt.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  ncclpp_is_selected(selected "${source}")
  if(selected)
    cmake_path(GET source STEM name)
    ncclpp_add_example(${name} SOURCES "${source}")
    ncclpp_add_test(example.${name}_sim COMMAND ${name}_sim)
    ncclpp_add_test(example.${name} COMMAND ${name} GPU DEPENDS ${name})
  endif()
endforeach()

ncclpp_add_subfolders()
