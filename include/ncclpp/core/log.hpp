// A header path of release 0.1, kept so that its programs still compile.
#include <ncclpp/communicator.hpp>
