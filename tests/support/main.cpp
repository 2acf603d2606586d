// The suites' main: Catch2's, with exit statuses and a listing that CTest can rely on.

#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/interfaces/catch_interfaces_registry_hub.hpp>
#include <catch2/interfaces/catch_interfaces_testcase.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <cctype>
#include <cstdio>
#include <string>
#include <support/ranks.hpp>
#include <vector>

namespace {

// Catch2 3.4 exits with 4 both when all was skipped and when four assertions failed.
struct skip_detector : Catch::EventListenerBase {
  using EventListenerBase::EventListenerBase;

  void testRunEnded(const Catch::TestRunStats& stats) override {
    const Catch::Counts& cases = stats.totals.testCases;
    all_skipped = cases.skipped > 0 && cases.skipped == cases.total();
  }

  static inline bool all_skipped = false;
};

const auto& all_cases() { return Catch::getRegistryHub().getTestCaseRegistry().getAllInfos(); }

// A case's name without the characters that mean something in a CMake list.
std::string ctest_name(std::string name) {
  for (char& c : name) {
    if (c == ';') c = ',';
    if (c == '[') c = '(';
    if (c == ']') c = ')';
    if (c == '\\' || c == '\t' || c == '\n') c = ' ';
  }
  return name;
}

// The filter that matches the case which CTest knows as `name`.
std::string filter_for(const std::string& name) {
  std::string filter;
  for (const Catch::TestCaseInfo* test : all_cases()) {
    if (ctest_name(test->name) != name) continue;
    if (!filter.empty()) filter += ',';
    for (const char c : test->name) {
      if (std::ispunct(static_cast<unsigned char>(c)) != 0) filter += '\\';
      filter += c;
    }
  }
  return filter.empty() ? name : filter;
}

// Prints each case that matches the command line as: name, tab, tags.
void list_for_ctest(const Catch::Config& config) {
  for (const Catch::TestCaseInfo* test : all_cases()) {
    if (test->isHidden()) continue;
    if (config.hasTestFilters() && !config.testSpec().matches(*test)) continue;
    std::string line = ctest_name(test->name) + '\t';
    for (const auto& tag : test->tags) line += static_cast<std::string>(tag.original) + ' ';
    std::puts(line.c_str());
  }
}

}  // namespace

CATCH_REGISTER_LISTENER(skip_detector)

int main(int argc, char** argv) {
  // A process that is killed must not take its last lines with it.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  Catch::Session session;
  bool list = false;
  std::string only_case;
  session.cli(session.cli() |
              Catch::Clara::Opt(list)["--list-for-ctest"]("list the cases with their tags") |
              Catch::Clara::Opt(only_case, "name")["--case"]("run one case, named as by CTest"));
  if (session.applyCommandLine(argc, argv) != 0) return 1;
  if (list) {
    list_for_ctest(session.config());
    return 0;
  }
  if (!only_case.empty()) session.configData().testsOrTags = {filter_for(only_case)};

  const int status = session.run();
  if (skip_detector::all_skipped) return support::skip_status;
  return status == 0 ? 0 : 1;
}
