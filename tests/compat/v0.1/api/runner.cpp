// Runs every case, or the one named as the argument.

#include "runner.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

namespace runner {
namespace {

std::atomic<bool> any_failed{false};

std::map<std::string, void (*)()>& all_cases() {
  static std::map<std::string, void (*)()> cases;
  return cases;
}

bool passes(void (*body)()) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    body();
    finish();
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

bool add(const char* name, void (*body)()) { return all_cases().emplace(name, body).second; }

void check(bool passed, const char* expression, const char* file, int line) {
  if (passed) return;
  any_failed = true;
  std::fprintf(stderr, "%s:%d: not true: %s\n", file, line, expression);
}

void finish() { std::exit(any_failed ? 1 : 0); }

}  // namespace runner

int main(int argc, char** argv) {
  int run = 0;
  int failed = 0;
  for (const auto& [name, body] : runner::all_cases()) {
    if (argc > 1 && name != argv[1]) continue;
    const bool passed = runner::passes(body);
    std::printf("%s %s\n", passed ? "ok    " : "FAILED", name.c_str());
    ++run;
    if (!passed) ++failed;
  }
  return run > 0 && failed == 0 ? 0 : 1;
}
