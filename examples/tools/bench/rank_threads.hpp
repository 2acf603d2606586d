#pragma once

#include <pthread.h>

#include <cstddef>
#include <cstring>
#include <vector>

namespace bench {

/// Lets ranks that are threads of one process wait for each other without using the GPU. On a GPU
/// that they share, a CUDA call that waits for the whole GPU would deadlock with another rank's
/// collective.
class rank_threads {
 public:
  explicit rank_threads(int size) : slots_(static_cast<std::size_t>(size)) {
    pthread_barrier_init(&barrier_, nullptr, static_cast<unsigned>(size));
  }
  rank_threads(const rank_threads&) = delete;
  rank_threads& operator=(const rank_threads&) = delete;
  ~rank_threads() { pthread_barrier_destroy(&barrier_); }

  void barrier() { pthread_barrier_wait(&barrier_); }

  /// Every thread's `value`, by rank.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather(int rank, const T& value) {
    slots_[static_cast<std::size_t>(rank)] = &value;
    barrier();
    std::vector<T> all;
    for (const void* each : slots_) all.push_back(*static_cast<const T*>(each));
    barrier();
    return all;
  }

  /// Copies rank 0's bytes to the others.
  void broadcast(int rank, void* data, std::size_t size) {
    const void* const source = all_gather(rank, data).front();
    if (rank != 0) std::memcpy(data, source, size);
    barrier();
  }

 private:
  pthread_barrier_t barrier_{};
  std::vector<const void*> slots_;
};

}  // namespace bench
