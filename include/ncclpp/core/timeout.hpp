#include <ncclpp/communicator.hpp>  // This path is kept for programs of release 0.1.
