#pragma once

#include <string>

#include "../worker.hpp"

namespace doctor::dumps {

/// What --dumps asks for.
struct request {
  std::string folder;  ///< Empty without that flag.
  std::string trace;   ///< Empty for none.
};

/// Joins the files, and writes the trace. What keeps it from either goes to standard error.
answer examine(const request& asked, bool json);

}  // namespace doctor::dumps
