#include <ncclpp/detail/cuda/driver.hpp>  // This path is kept for programs of release 0.1.
