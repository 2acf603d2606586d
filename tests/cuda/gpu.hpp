#pragma once

#include <future>
#include <ncclpp/cuda/device.hpp>
#include <thread>
#include <type_traits>

inline constexpr ncclpp::device gpu{0};

template <class T>
inline constexpr bool is_move_only =
    !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T> &&
    std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> &&
    std::is_nothrow_destructible_v<T>;

/// Holds back a stream's later work until it is opened or destroyed.
class closed_gate {
 public:
  explicit closed_gate(cudaStream_t stream) {
    const auto wait = [](void* opened) {
      const std::unique_ptr<std::future<void>> owned{static_cast<std::future<void>*>(opened)};
      owned->wait();
    };
    if (cudaLaunchHostFunc(stream, wait, new std::future{opened_.get_future()}) != cudaSuccess) {
      throw std::runtime_error("cudaLaunchHostFunc failed");
    }
  }

  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};
