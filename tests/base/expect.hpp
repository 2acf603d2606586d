#pragma once

/// \file
/// What the suites expect of an error, and of the simulator when a case ends.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <functional>
#include <ncclpp/errors.hpp>
#include <ncclpp/sim.hpp>
#include <string>
#include <support/environment.hpp>
#include <typeinfo>

namespace nc = ncclpp;
namespace sim = ncclpp::sim;

/// Checks that the statement throws exactly that type, that the message has `text` in it, and that
/// the error names the statement's file and line.
#define CHECK_ERROR(type, text, ...) \
  expect::error(typeid(type), text, nc::call_site::current(), [&] { (void)(__VA_ARGS__); })

/// Moves from an owner that the test goes on to use.
template <class Owner>
Owner take(Owner& owner) {
  return std::move(owner);
}

namespace expect {

inline void error(const std::type_info& type, const std::string& text, nc::call_site where,
                  const std::function<void()>& statement) {
  using Catch::Matchers::ContainsSubstring;
  const std::string file = where.file;
  const std::string place = file.substr(file.rfind('/') + 1) + ':' + std::to_string(where.line);
  INFO("the statement at " << place);
  try {
    statement();
  } catch (const nc::error& thrown) {
    CHECK_THAT(thrown.what(), ContainsSubstring(text) && ContainsSubstring(place));
    INFO(thrown.what());
    CHECK(typeid(thrown).name() == std::string{type.name()});
    CHECK(thrown.where().file == file);
    CHECK(thrown.where().line == where.line);
    return;
  }
  FAIL_CHECK("nothing was thrown");
}

/// The `Error` that `body` throws.
template <class Error, class Body>
Error thrown_by(Body body) {
  try {
    body();
  } catch (const Error& thrown) {
    return thrown;
  }
  throw std::logic_error("nothing was thrown");
}

/// A fresh simulated machine, which the case must leave with nothing leaked or misused.
template <int Devices = 4>
struct clean_machine {
  clean_machine() { sim::reset(Devices); }
  clean_machine(const clean_machine&) = delete;
  clean_machine& operator=(const clean_machine&) = delete;
  ~clean_machine() {
    CHECK(support::eventually([] { return sim::live().total() == 0; }, std::chrono::seconds{10}));
    CHECK(sim::misuses() == 0);
    CHECK(sim::group_depth() == 0);
  }
};

/// Sets a variable of the environment, which must not be set already, for a scope.
class variable {
 public:
  variable(const char* name, const char* value) : name_(name) { ::setenv(name, value, 1); }
  variable(const variable&) = delete;
  variable& operator=(const variable&) = delete;
  ~variable() { ::unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace expect
