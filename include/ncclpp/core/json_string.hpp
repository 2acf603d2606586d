#include <ncclpp/detail/base/json_string.hpp>  // This path is kept for programs of release 0.1.
