#pragma once

#if __has_include("ncclpp.hpp")
#include "ncclpp.hpp"  // the single header, copied into the project
#else
#include <ncclpp/ncclpp.hpp>
#endif

/// Adds up rank + 1 over the team.
float sum_of_ranks(ncclpp::team& team);
