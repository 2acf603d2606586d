#include "worker.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>
#include <vector>

namespace doctor {
namespace {

using std::chrono::steady_clock;
using namespace std::chrono_literals;

// Moves the pipe clear of the standard streams, and lets go of all else that was inherited.
int keep_only(int pipe, bool verbose) {
  const int kept = fcntl(pipe, F_DUPFD_CLOEXEC, 3);
  const int null = open("/dev/null", O_RDWR);
  dup2(null, STDIN_FILENO);
  if (!verbose) dup2(null, STDERR_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // NCCL logs to standard output

  std::vector<int> open_files;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd", unreadable}) {
    open_files.push_back(std::stoi(entry.path().filename()));
  }
  for (const int file : open_files) {
    if (file > STDERR_FILENO && file != kept) close(file);
  }
  return kept;
}

// The message is the status as a digit, the output, and a zero byte to show that it is whole.
[[noreturn]] void serve(const std::function<answer()>& work, int pipe, bool verbose) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::FILE* const channel = fdopen(keep_only(pipe, verbose), "w");
  if (channel == nullptr) std::_Exit(EXIT_FAILURE);
  const answer reply = work();
  fmt::print(channel, "{}{}{}", reply.status, reply.output, '\0');
  std::fflush(nullptr);
  // On an unfit node, exit handlers could wait for a stuck probe, or pull the driver from under it.
  if (reply.status > 1) std::_Exit(EXIT_SUCCESS);
  std::exit(EXIT_SUCCESS);
}

std::optional<answer> receive(int pipe, steady_clock::time_point deadline) {
  std::string message;
  while (message.empty() || message.back() != '\0') {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now());
    if (left <= 0ms) return std::nullopt;
    pollfd readable{pipe, POLLIN, 0};
    if (poll(&readable, 1, static_cast<int>(left.count())) <= 0) continue;
    std::array<char, 16384> block{};
    const ssize_t size = read(pipe, block.data(), block.size());
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) return std::nullopt;
    message.append(block.data(), static_cast<std::size_t>(size));
  }
  return answer{message.front() - '0', message.substr(1, message.size() - 2)};
}

// The child's wait status, if it ends by the deadline.
std::optional<int> reap(pid_t child, steady_clock::time_point deadline) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (steady_clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(5ms);
  }
  return status;
}

}  // namespace

worker_result run_worker(const std::function<answer()>& work, std::chrono::milliseconds limit,
                         bool verbose) {
  const auto deadline = steady_clock::now() + limit;
  std::signal(SIGCHLD, SIG_DFL);  // an inherited "ignore" would discard the child's status
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return {{}, fmt::format("no pipe: {}", std::strerror(errno))};
  const pid_t child = fork();
  const int fork_error = errno;
  if (child == 0) serve(work, ends[1], verbose);
  close(ends[1]);

  worker_result result;
  if (child > 0) result.reply = receive(ends[0], deadline);
  close(ends[0]);
  if (child < 0) return {{}, fmt::format("no process: {}", std::strerror(fork_error))};

  // The next job should find the GPUs free, so the worker gets time to leave them.
  const std::optional<int> status = reap(child, std::min(deadline, steady_clock::now() + 5s));
  if (!status) {
    kill(child, SIGKILL);
    reap(child, steady_clock::now() + 100ms);
    result.trouble = "it stopped answering";
  } else if (WIFSIGNALED(*status)) {
    result.trouble =
        fmt::format("it died of signal {} ({})", WTERMSIG(*status), strsignal(WTERMSIG(*status)));
  } else {
    result.trouble = fmt::format("it exited with status {}", WEXITSTATUS(*status));
  }
  return result;
}

}  // namespace doctor
