# The referee as pure logic, and the channels with stand-ins for communicators.
ncclpp_add_suite(referee_tests SOURCES
  ledger_test.cpp mismatch_test.cpp quorum_test.cpp side_channel_test.cpp stall_test.cpp
  wire_test.cpp)
