#pragma once

/// \file
/// Reading what a failure has left.

#include <diagnosis/jobs.hpp>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

namespace dump_tests {

using namespace verdict_tests;
using nlohmann::json;

/// The names of all that a folder holds, hidden or not. None if it does not exist.
inline std::set<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator{folder, missing}) {
    names.insert(entry.path().filename());
  }
  return names;
}

/// The files that are not hidden. It throws if one of them is not whole.
inline std::vector<json> dumps_in(const std::string& folder) {
  std::vector<json> dumps;
  for (const std::string& name : names_in(folder)) {
    if (name.front() != '.') dumps.push_back(json::parse(support::read_file(folder + '/' + name)));
  }
  return dumps;
}

/// The first entry of a dump's or a world's "communicators" that has this name, or null.
inline json communicator_in(const json& holder, const std::string& name) {
  for (const json& each : holder.at("communicators")) {
    if (each.at("name") == name) return each;
  }
  return nullptr;
}

inline std::string text_of(const json& value) { return value.dump(); }

}  // namespace dump_tests
