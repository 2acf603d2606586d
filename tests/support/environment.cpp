#include <support/environment.hpp>

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace support {
namespace {

bool can_listen_on(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(static_cast<in_port_t>(port));
  const int fd = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool bound = ::bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  ::close(fd);
  return bound;
}

// An abstract socket is a machine-wide lock that ends with this process and leaves no file.
bool claim_until_exit(int port) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  ("ncclpp-test-port-" + std::to_string(port)).copy(address.sun_path + 1, 64);
  const int fd = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (::bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return true;
  ::close(fd);
  return false;
}

}  // namespace

bool under_sanitizer() {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return true;
#elif defined(__has_feature)
  return __has_feature(address_sanitizer) || __has_feature(thread_sanitizer);
#else
  return false;
#endif
}

std::string this_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

int free_port() {
  // Below the kernel's ephemeral range, so that no outgoing connection takes the port meanwhile,
  // and spaced, because launchers also use the ports just above the one that they are given.
  constexpr int first = 12000;
  constexpr int spacing = 16;
  constexpr int slots = 1000;
  for (int attempt = 0; attempt < slots; ++attempt) {
    const int port = first + (::getpid() + attempt) % slots * spacing;
    if (claim_until_exit(port) && can_listen_on(port)) return port;
  }
  throw std::runtime_error("no free port on loopback");
}

bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit) {
  const auto deadline = clock::now() + limit;
  while (!condition()) {
    if (clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return true;
}

std::string read_file(const std::string& path) {
  // This way an error in mid-read, as from a process that has just ended, throws nothing.
  std::ostringstream contents;
  contents << std::ifstream{path, std::ios::binary}.rdbuf();
  return contents.str();
}

std::vector<std::string> thread_names() {
  std::vector<std::string> names;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    const std::string line = read_file(task.path() / "comm");
    if (!line.empty()) names.push_back(line.substr(0, line.size() - 1));
  }
  return names;
}

void write_file(const std::string& path, const std::string& contents) {
  const std::string draft = path + ".draft" + std::to_string(::gettid());
  if (!(std::ofstream{draft, std::ios::binary} << contents << std::flush)) {
    throw std::runtime_error("cannot write " + path);
  }
  std::filesystem::rename(draft, path);
}

scratch_folder::scratch_folder()
    : path_{std::filesystem::temp_directory_path() / "ncclpp-test-XXXXXX"} {
  if (::mkdtemp(path_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + path_);
  }
}

scratch_folder::~scratch_folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace support
