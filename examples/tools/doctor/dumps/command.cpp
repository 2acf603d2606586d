#include "command.hpp"

#include <ncclpp/detail/base/json_string.hpp>

#include <fmt/format.h>
#include <sysexits.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "folder.hpp"
#include "parse.hpp"
#include "report.hpp"

namespace doctor::dumps {
namespace {

constexpr int some_skipped = 1;
constexpr int nothing_read = 2;

void complain(std::string_view what, const std::string& path, std::string_view why) {
  fmt::print(stderr, "ncclpp-doctor: cannot {} {}: {}\n", what, ncclpp::detail::json_string(path),
             why);
}

/// Returns why it could not, or nothing.
std::string save_trace(const request& asked, const evidence& found,
                       const std::vector<diagnosis>& worlds) {
  for (const document& each : found.documents) {
    std::error_code ignored;
    if (std::filesystem::equivalent(asked.folder + '/' + each.name, asked.trace, ignored)) {
      return "it is one of the files to be joined";
    }
  }
  std::FILE* const file = std::fopen(asked.trace.c_str(), "w");
  if (file == nullptr) return std::strerror(errno);
  write_trace(worlds, file);
  const bool failed = std::ferror(file) != 0;
  return std::fclose(file) != 0 || failed ? std::strerror(errno) : "";
}

}  // namespace

answer examine(const request& asked, bool json) {
  try {
    const evidence found = read_folder(asked.folder);
    const std::vector<world> worlds = join_worlds(found);
    std::vector<diagnosis> diagnoses;
    diagnoses.reserve(worlds.size());
    for (const world& each : worlds) diagnoses.push_back(diagnose(each));

    answer reply{found.skipped.empty() ? EX_OK : some_skipped,
                 json ? to_json(found, diagnoses) : to_text(found, diagnoses)};
    if (worlds.empty()) {
      reply.status = nothing_read;
    } else if (!asked.trace.empty()) {
      if (const std::string why = save_trace(asked, found, diagnoses); !why.empty()) {
        complain("write the trace to", asked.trace, why);
        reply.status = EX_IOERR;
      }
    }
    return reply;
  } catch (const unreadable& problem) {
    complain("read the folder", asked.folder, problem.what());
  } catch (const std::bad_alloc&) {
    complain("read the folder", asked.folder, "out of memory");
  }
  return {nothing_read, {}};
}

}  // namespace doctor::dumps
