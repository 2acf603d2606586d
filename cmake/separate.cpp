// All of ncclpp's function bodies, for programs built with NCCLPP_SEPARATE_COMPILATION.

#define NCCLPP_IMPLEMENTATION
#include <ncclpp/ncclpp.hpp>
