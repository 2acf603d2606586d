#include "library.hpp"

#include <ncclpp_single.hpp>

namespace {

namespace nc = ncclpp;

void log_to(std::string* messages) {
  nc::set_log_handler([messages](std::string_view message) { *messages += message; });
}

void write_log(const std::string& message) { nc::log_failure(nc::error{message, {}}); }

void group(const std::function<void()>& body) { nc::group(body); }

void throw_usage_error() { throw nc::usage_error{"refused", {}}; }

bool catches(void (*body)()) {
  try {
    body();
  } catch (const nc::error&) {
    return true;
  }
  return false;
}

bool sees_open_group() {
  return catches([] { nc::stream{nc::device{0}}.synchronize(); });
}

int sum_on_a_team(const std::function<void()>& meanwhile) {
  nc::team team{{0, 1}};
  meanwhile();
  int total = 0;
  team.run([&](nc::communicator& comm) {
    const int sum = comm.all_reduce_value(comm.rank() + 1, nc::sum);
    if (comm.rank() == 0) total = sum;
  });
  return total;
}

}  // namespace

extern "C" const library vendored_library{
    NCCLPP_VERSION_MAJOR, log_to,  write_log,    group, sees_open_group,
    throw_usage_error,    catches, sum_on_a_team};
