#include <support/ranks.hpp>

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

namespace support {
namespace {

std::string launch_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw std::runtime_error("start rank programs with support::ranks");
  return value;
}

}  // namespace

void mailbox::put(const std::string& key, const std::string& bytes) const {
  write_file(folder_ + '/' + key, bytes);
}

bool mailbox::has(const std::string& key) const {
  return ::access((folder_ + '/' + key).c_str(), F_OK) == 0;
}

std::string mailbox::get(const std::string& key) const {
  if (!eventually([&] { return has(key); }, std::chrono::minutes{1})) {
    throw std::runtime_error("nobody put " + key);
  }
  return read_file(folder_ + '/' + key);
}

rank_context::rank_context()
    : mailbox{launch_variable("NCCLPP_TEST_FOLDER")},
      rank_{std::stoi(launch_variable("NCCLPP_TEST_RANK"))},
      size_{std::stoi(launch_variable("NCCLPP_TEST_SIZE"))},
      argument_{launch_variable("NCCLPP_TEST_ARGUMENT")} {
  // A test that crashes runs no destructors. It may even have died already.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::kill(std::stoi(launch_variable("NCCLPP_TEST_PARENT")), 0) != 0) std::_Exit(1);
}

void rank_context::barrier() {
  const std::string prefix = "barrier." + std::to_string(barriers_passed_++) + ".rank";
  put(prefix + std::to_string(rank_));
  for (int other = 0; other < size_; ++other) get(prefix + std::to_string(other));
}

bool outcomes::ok() const {
  return std::all_of(ranks.begin(), ranks.end(), [](const outcome& rank) { return rank.ok(); });
}

std::string outcomes::report() const {
  std::string text;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    text += "--- rank " + std::to_string(rank) + ' ' + ranks[rank].report();
  }
  return text;
}

environment rank_environment(int rank, int size) {
  if (on_simulator()) {
    if (std::getenv("NCCLPP_SIM_DEVICES") != nullptr) return {};
    return {{"NCCLPP_SIM_DEVICES", std::to_string(std::max(size, 4))}};
  }
  // NCCL lets ranks share a GPU if each claims another host. They then talk over loopback.
  return {{"NCCL_HOSTID", "rank" + std::to_string(rank)},
          {"NCCL_SOCKET_IFNAME", "=lo"},
          {"NCCL_IB_DISABLE", "1"},
          {"NCCL_NET_PLUGIN", "none"},
          {"NCCL_RAS_ENABLE", "0"}};
}

ranks::ranks(const std::string& program, int size, const launch_options& options)
    : mail_{folder_.path()} {
  for (int rank = 0; rank < size; ++rank) {
    // The first to name a variable wins.
    environment variables;
    if (options.rank_env.count(rank) != 0) variables = options.rank_env.at(rank);
    variables.insert(options.env.begin(), options.env.end());
    variables.merge(rank_environment(rank, size));
    variables.insert({{"NCCLPP_TEST_FOLDER", folder_.path()},
                      {"NCCLPP_TEST_RANK", std::to_string(rank)},
                      {"NCCLPP_TEST_SIZE", std::to_string(size)},
                      {"NCCLPP_TEST_ARGUMENT", options.argument},
                      {"NCCLPP_TEST_PARENT", std::to_string(::getpid())}});

    std::vector<std::string> command;
    if (options.rank_prefix.count(rank) != 0) command = options.rank_prefix.at(rank);
    command.insert(command.end(), {this_executable(), "rank program " + program});
    processes_.emplace_back(command, variables, options.time_limit);
  }
}

outcomes ranks::wait() {
  outcomes result;
  for (process& rank : processes_) result.ranks.push_back(rank.wait());
  return result;
}

outcomes run_ranks(const std::string& program, int size, const launch_options& options) {
  return ranks{program, size, options}.wait();
}

outcomes require_ranks(const std::string& program, int size, const launch_options& options) {
  outcomes result = run_ranks(program, size, options);
  const auto skipped = [](const outcome& rank) { return rank.exit_code == skip_status; };
  if (size > 0 && std::all_of(result.ranks.begin(), result.ranks.end(), skipped)) {
    SKIP(result[0].output.substr(result[0].output.find("SKIPPED")));
  }
  INFO(program << " on " << size << " ranks\n" << result.report());
  REQUIRE(result.ok());
  return result;
}

void check_side_by_side(const std::string& program, int size,
                        const std::vector<launch_options>& launches,
                        const std::function<void(const outcomes&)>& check) {
  std::deque<ranks> running;
  for (const launch_options& options : launches) running.emplace_back(program, size, options);
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const outcomes ended = running[i].wait();
    INFO(program << " with \"" << launches[i].argument << "\"\n" << ended.report());
    check(ended);
  }
}

void check_with_each_argument(const std::string& program,
                              const std::vector<std::string>& arguments) {
  std::vector<launch_options> launches;
  for (const std::string& argument : arguments) launches.emplace_back().argument = argument;
  check_side_by_side(program, 1, launches, [](const outcomes& ended) { CHECK(ended.ok()); });
}

}  // namespace support
