# Raw CUDA and NCCL calls that must behave alike on the simulator and on a GPU.
ncclpp_add_suite(conformance_tests GPU
  SOURCES devices.cpp memory.cpp streams.cpp capture.cpp one_rank.cpp two_ranks.cpp grow.cpp
  LIBRARIES ${CMAKE_DL_LIBS})

# A program that knows nothing of ncclpp.
add_executable(plain_program_sim plain_program.cpp)
target_link_libraries(plain_program_sim PRIVATE ncclpp_sim)
ncclpp_add_test(plain_program_sim COMMAND $<TARGET_FILE:plain_program_sim> DEPENDS plain_program_sim)
if(ncclpp_has_gpu)
  add_executable(plain_program plain_program.cpp)
  target_link_libraries(plain_program PRIVATE ncclpp::ncclpp)
  ncclpp_add_test(plain_program GPU COMMAND $<TARGET_FILE:plain_program> DEPENDS plain_program
    ENVIRONMENT NCCL_SOCKET_IFNAME==lo NCCL_RAS_ENABLE=0)
endif()
