#pragma once

#include <cstdio>
#include <stdexcept>

#include "records.hpp"

namespace doctor::dumps {

/// Says, for the user, why a file or the folder cannot be used.
struct unreadable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The format in the `otherData` of the trace that the doctor writes.
inline constexpr const char* joined_trace_format = "ncclpp-joined-trace";

/// Reads a dump, or a history in either form, from UTF-8. Keys may come in any order, and unknown
/// ones are ignored. Returns nothing for the doctor's own trace. Throws `unreadable`.
std::optional<document> parse_document(std::FILE* input, word_pool& words);

}  // namespace doctor::dumps
