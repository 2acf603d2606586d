# The transport, launcher detection and the rendezvous, with threads for ranks and no GPU involved.
ncclpp_add_suite(launch_tests SOURCES
  environment_test.cpp link_test.cpp parser_test.cpp rendezvous_test.cpp wire_test.cpp)
