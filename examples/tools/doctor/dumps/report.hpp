#pragma once

/// \file
/// The three forms of the doctor's answer.

#include <cstdio>

#include "diagnosis.hpp"

namespace doctor::dumps {

std::string to_text(const evidence& found, const std::vector<diagnosis>& worlds);

/// One line, of the format ncclpp-dump-report.
std::string to_json(const evidence& found, const std::vector<diagnosis>& worlds);

/// A call as a history has it.
std::string to_json(const call& made);

/// Writes one trace in Chrome's format, with a row for each rank and in it a track for each
/// communicator. An error is left in `to`.
void write_trace(const std::vector<diagnosis>& worlds, std::FILE* to);

}  // namespace doctor::dumps
