#include <support/process.hpp>

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

namespace support {
namespace {

std::vector<std::string> changed_environment(const environment& changes) {
  std::vector<std::string> entries;
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string entry = *inherited;
    if (changes.count(entry.substr(0, entry.find('='))) == 0) entries.push_back(entry);
  }
  for (const auto& [name, value] : changes) {
    if (value) entries.push_back(name + '=' + *value);
  }
  return entries;
}

std::vector<char*> null_terminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t spawn_group_leader(std::vector<std::string> command, std::vector<std::string> variables,
                         const std::string& log) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_APPEND, 0);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);

  // Test runners ignore signals such as SIGPIPE, and children would inherit that.
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  pid_t pid = -1;
  const int error =
      ::posix_spawnp(&pid, command.at(0).c_str(), &files, &attributes,
                     null_terminated(command).data(), null_terminated(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start " + command[0]);
  }
  return pid;
}

}  // namespace

std::string outcome::report() const {
  const std::string status = timed_out     ? "was killed at its time limit"
                             : signal != 0 ? "died of signal " + std::to_string(signal)
                                           : "exited with " + std::to_string(exit_code);
  const auto time = std::chrono::duration_cast<std::chrono::milliseconds>(ended - started);
  return status + " after " + std::to_string(time.count()) + " ms:\n" + output;
}

process::process(std::vector<std::string> command, const environment& changes,
                 std::chrono::milliseconds time_limit)
    : deadline_{clock::now() + time_limit} {
  const std::string log = folder_.path() + "/output";
  write_file(log, "");
  outcome_.started = clock::now();
  pid_ = spawn_group_leader(std::move(command), changed_environment(changes), log);
  reaper_ = std::thread{[this] { reap(); }};
}

process::~process() {
  {
    const std::lock_guard lock{mutex_};
    if (!ended_) ::kill(-pid_, SIGKILL);
  }
  reaper_.join();
}

void process::reap() {
  // Look first and reap under the lock, so that no signal goes to a recycled id.
  siginfo_t info{};
  while (::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOWAIT) != 0) {
    if (errno != EINTR) break;
  }
  const std::lock_guard lock{mutex_};
  outcome_.ended = clock::now();
  (info.si_code == CLD_EXITED ? outcome_.exit_code : outcome_.signal) = info.si_status;
  ::kill(-pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
  ended_ = true;
  changed_.notify_all();
}

bool process::running() const {
  const std::lock_guard lock{mutex_};
  return !ended_;
}

void process::signal(int number) {
  const std::lock_guard lock{mutex_};
  if (!ended_) ::kill(pid_, number);
}

std::string process::output() const { return read_file(folder_.path() + "/output"); }

bool process::wait_for_output(const std::string& text) const {
  const auto printed = [&] { return output().find(text) != std::string::npos; };
  eventually([&] { return printed() || !running(); },
             std::chrono::ceil<std::chrono::milliseconds>(deadline_ - clock::now()));
  return printed();
}

outcome process::wait() {
  std::unique_lock lock{mutex_};
  if (!changed_.wait_until(lock, deadline_, [this] { return ended_; })) {
    outcome_.timed_out = true;
    ::kill(-pid_, SIGKILL);
    changed_.wait(lock, [this] { return ended_; });
  }
  outcome_.output = output();
  return outcome_;
}

outcome run(std::vector<std::string> command, const environment& changes,
            std::chrono::milliseconds time_limit) {
  return process{std::move(command), changes, time_limit}.wait();
}

bool has_program(const std::string& name) {
  return run({"sh", "-c", R"(command -v "$0")", name}).ok();
}

}  // namespace support
