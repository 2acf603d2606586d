#pragma once

/// \file
/// Runs ranks as processes: copies of the current program, each inside a named rank program.

#include <catch2/catch_test_macros.hpp>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <support/process.hpp>
#include <type_traits>
#include <utility>
#include <vector>

/// Defines what each rank runs. The body gets `support::rank_context& self` and may use Catch2's
/// assertions: the rank exits with 1 if one fails or an exception escapes, and otherwise with 0.
#define NCCLPP_RANK_PROGRAM(name)                               \
  static void rank_program_##name(support::rank_context& self); \
  TEST_CASE("rank program " #name, "[.]") {                     \
    support::rank_context self;                                 \
    rank_program_##name(self);                                  \
  }                                                             \
  static void rank_program_##name([[maybe_unused]] support::rank_context& self)

namespace support {

/// Named values that the ranks and their test pass to each other, through files.
class mailbox {
 public:
  explicit mailbox(std::string folder) : folder_{std::move(folder)} {}

  /// The shared scratch folder.
  const std::string& folder() const { return folder_; }

  void put(const std::string& key, const std::string& bytes = {}) const;
  bool has(const std::string& key) const;
  /// Blocks until someone has put `key`. Throws after a minute.
  std::string get(const std::string& key) const;

  template <class T>
  void put_value(const std::string& key, const T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    put(key, std::string(reinterpret_cast<const char*>(&value), sizeof value));
  }

  template <class T>
  T get_value(const std::string& key) const {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::string bytes = get(key);
    if (bytes.size() != sizeof(T)) throw std::runtime_error(key + " holds another type");
    alignas(T) unsigned char storage[sizeof(T)];
    std::memcpy(storage, bytes.data(), sizeof(T));
    return *reinterpret_cast<const T*>(storage);
  }

 private:
  std::string folder_;
};

/// What a rank program knows about its launch.
class rank_context : public mailbox {
 public:
  rank_context();

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The GPU to use: the rank's own on the simulator, and on hardware GPU 0, which all share.
  int device() const { return on_simulator() ? rank_ : 0; }
  /// `launch_options::argument`.
  const std::string& argument() const { return argument_; }

  /// Blocks until every rank has called it as often as this one.
  void barrier();

  /// Calls `make` on rank 0, and returns its result, such as NCCL's id, on every rank.
  template <class Make>
  auto from_root(Make make) {
    const std::string key = "from_root." + std::to_string(values_shared_++);
    if (rank_ == 0) put_value(key, make());
    return get_value<decltype(make())>(key);
  }

 private:
  int rank_;
  int size_;
  std::string argument_;
  int barriers_passed_ = 0;
  int values_shared_ = 0;
};

struct launch_options {
  std::string argument;
  environment env;                                      ///< for all ranks
  std::map<int, environment> rank_env;                  ///< for single ranks; overrides `env`
  std::map<int, std::vector<std::string>> rank_prefix;  ///< a wrapper, such as `ip netns exec a`
  std::chrono::milliseconds time_limit = std::chrono::seconds{60};
};

/// How each rank ended.
struct outcomes {
  std::vector<outcome> ranks;

  const outcome& operator[](int rank) const { return ranks.at(static_cast<std::size_t>(rank)); }
  bool ok() const;
  std::string report() const;
};

/// A running launch. Ranks still alive are killed on destruction, or if the launching thread dies.
class ranks {
 public:
  ranks(const std::string& program, int size, const launch_options& options = {});

  process& operator[](int rank) { return processes_.at(static_cast<std::size_t>(rank)); }
  const mailbox& mail() const { return mail_; }
  /// Blocks until all have ended or reached the time limit.
  outcomes wait();

 private:
  scratch_folder folder_;
  mailbox mail_;
  std::deque<process> processes_;
};

/// Runs a rank program to its end.
outcomes run_ranks(const std::string& program, int size, const launch_options& options = {});

/// Runs a rank program, and fails the current case with all output unless every rank succeeds.
/// Skips the case if every rank skipped.
outcomes require_ranks(const std::string& program, int size, const launch_options& options = {});

/// Runs all the launches of a program at the same time, and gives `check` how each ended. A failed
/// assertion in it shows that launch's output.
void check_side_by_side(const std::string& program, int size,
                        const std::vector<launch_options>& launches,
                        const std::function<void(const outcomes&)>& check);

/// Runs a program of one rank once for each argument, all at the same time, and fails the current
/// case with the output of each that does not succeed.
void check_with_each_argument(const std::string& program,
                              const std::vector<std::string>& arguments);

/// The variables that let `size` processes be ranks on this machine's real or simulated GPUs.
environment rank_environment(int rank, int size);

/// The exit status of a program whose cases were all skipped.
constexpr int skip_status = 77;

}  // namespace support
