#pragma once

#include "json.hpp"
#include "rank_threads.hpp"
#include "raw.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace bench {

/// A rank that this process drives.
struct local_rank {
  const communicator* comm;
  ncclComm_t handle;  ///< The same communicator, for raw calls.
  cudaStream_t stream;
  int rank;
};

/// The ranks of a run: one of a launcher's job, or several GPUs of this process. Every protection
/// has its default. All processes must call the same members in the same order.
class world {
 public:
  /// Without a launcher it takes `gpus` GPUs, or all. The table goes to `table`. With `threads`,
  /// the job's ranks are threads of this process, and each counts as a process below.
  world(const nc::job& job, std::optional<int> gpus, std::FILE* table,
        rank_threads* threads = nullptr);

  [[nodiscard]] const nc::job& job() const { return job_; }
  [[nodiscard]] int size() const { return local_.front().comm->size(); }
  [[nodiscard]] const std::vector<local_rank>& local() const { return local_; }
  [[nodiscard]] bool on_simulator() const { return simulated_; }

  [[nodiscard]] bool on_threads() const { return threads_ != nullptr; }

  /// Waits for raw calls too, and so ends a timed batch. Ranks that are threads also meet here.
  void drain(cudaStream_t stream) const;
  /// Waits, under the deadline, for all that is on the ranks' streams.
  void wait() const;
  /// Waits for the other processes too.
  void barrier() const;
  /// Calls `body(index into local())` for all local ranks at once, each with its GPU current.
  void on_a_thread_each(const std::function<void(std::size_t)>& body);
  void close();

  /// The reduction of every process's `value`.
  template <class T, class Op>
  [[nodiscard]] T across_processes(T value, Op op) const {
    return job_.size() == 1 ? value : single_.all_reduce_value(value, op);
  }

  /// Whether `holds` is true in every process.
  [[nodiscard]] bool everywhere(bool holds) const;

  /// Every process's `value`, by rank.
  template <class T>
  [[nodiscard]] std::vector<T> from_each_process(const T& value) const {
    if (job_.size() == 1) return {value};
    if (threads_ != nullptr) return threads_->all_gather(job_.rank(), value);
    const nc::device_buffer<T> mine{single_.device(), std::vector<T>(1, value)};
    nc::device_buffer<T> all{single_.device(), static_cast<std::size_t>(job_.size())};
    single_.all_gather(mine, all);
    single_.wait();
    return all.to_host(single_.stream());
  }

  /// Prints a line of the table, on the first process only.
  void say(const std::string& line) const;
  /// Says what runs where.
  void introduce() const;
  /// Says why figures from these ranks mean nothing, if that is so.
  void warn() const;
  [[nodiscard]] json describe() const;

 private:
  struct rank_place {
    std::array<char, 64> host;
    std::array<char, 64> gpu;
    std::array<char, 32> bus_id;
    int pid;
    int device;
  };

  static rank_place place_of(nc::device gpu);
  [[nodiscard]] bool shares_a_gpu() const;
  [[nodiscard]] std::optional<std::string> warning() const;

  nc::job job_;
  std::FILE* table_;
  rank_threads* threads_;
  bool simulated_;
  communicator single_;
  std::optional<nc::basic_team<tapped_api>> team_;
  std::vector<local_rank> local_;
  std::vector<rank_place> places_;
};

}  // namespace bench
