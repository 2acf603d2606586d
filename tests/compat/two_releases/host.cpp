// Two shared libraries, each with a copy of the single header, share ncclpp's singletons if the
// copies are of one release, and otherwise not. Every symbol is visible and loaded globally, which
// is the case in which the most is shared.

#include <dlfcn.h>

#include <stdexcept>

#include "../v0.1/api/runner.hpp"
#include "library.hpp"

namespace {

const library& load(const char* path) {
  void* const handle = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  if (handle == nullptr) throw std::runtime_error{dlerror()};
  return *static_cast<const library*>(dlsym(handle, "vendored_library"));
}

bool knows_errors_of(const library& catcher, const library& thrower) try {
  return catcher.catches(thrower.throw_usage_error);
} catch (const std::runtime_error&) {
  return false;
}

void check_sharing(const library& a, const library& b, bool shared) {
  CHECK(&a != &b && (a.major_version == b.major_version) == shared);

  static std::string to_a;
  static std::string to_b;
  a.log_to(&to_a);
  b.log_to(&to_b);
  a.log("a");
  b.log("b");
  CHECK(to_a == (shared ? "" : "a") && to_b == (shared ? "ab" : "b"));

  CHECK(!a.sees_open_group() && !b.sees_open_group());
  a.group([&] { CHECK(a.sees_open_group() && b.sees_open_group() == shared); });
  b.group([&] { CHECK(b.sees_open_group() && a.sees_open_group() == shared); });

  CHECK(knows_errors_of(a, a) && knows_errors_of(b, b));
  CHECK(knows_errors_of(a, b) == shared && knows_errors_of(b, a) == shared);

  CHECK(a.sum_on_a_team([&] { CHECK(b.sum_on_a_team([] {}) == 3); }) == 3);
}

}  // namespace

CASE(two_releases_share_nothing) {
  const library& first = load(THIS_RELEASE);
  check_sharing(first, load(OTHER_RELEASE), false);
}

CASE(two_copies_of_one_release_share_their_singletons) {
  const library& first = load(THIS_RELEASE);
  check_sharing(first, load(THIS_RELEASE_AGAIN), true);
}
