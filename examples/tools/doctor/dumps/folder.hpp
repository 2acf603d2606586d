#pragma once

#include "records.hpp"

namespace doctor::dumps {

/// Reads the files in a folder, other than hidden ones, and lists those that it must skip. Throws
/// `unreadable` if the folder cannot be listed or is past a limit, before any file is read.
evidence read_folder(const std::string& path);

}  // namespace doctor::dumps
