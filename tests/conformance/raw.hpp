// Small owners and shorthands for tests written against the C APIs.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>

#include <chrono>
#include <future>
#include <support/support.hpp>
#include <thread>
#include <vector>

namespace raw {

using namespace std::chrono_literals;
using floats = std::vector<float>;

inline void ok(cudaError_t code, int line = __builtin_LINE()) {
  if (code == cudaSuccess) return;
  throw std::runtime_error{cudaGetErrorName(code) + (" at line " + std::to_string(line))};
}

inline void ok(ncclResult_t code, int line = __builtin_LINE()) {
  if (code == ncclSuccess) return;
  throw std::runtime_error{ncclGetErrorString(code) + (" at line " + std::to_string(line)) + ": " +
                           ncclGetLastError(nullptr)};
}

struct immovable {
  immovable() = default;
  immovable(const immovable&) = delete;
  immovable& operator=(const immovable&) = delete;
};

struct stream : immovable {
  explicit stream(unsigned flags = cudaStreamNonBlocking) {
    ok(cudaStreamCreateWithFlags(&handle, flags));
  }
  ~stream() { cudaStreamDestroy(handle); }
  operator cudaStream_t() const { return handle; }
  cudaStream_t handle = nullptr;
};

struct event : immovable {
  explicit event(unsigned flags = cudaEventDisableTiming) {
    ok(cudaEventCreateWithFlags(&handle, flags));
  }
  ~event() { cudaEventDestroy(handle); }
  operator cudaEvent_t() const { return handle; }
  cudaEvent_t handle = nullptr;
};

/// Device memory on the current device.
template <class T = float>
struct buffer : immovable {
  explicit buffer(const std::vector<T>& values) : size{values.size()} {
    ok(cudaMalloc(reinterpret_cast<void**>(&data), bytes()));
    const stream own;
    ok(cudaMemcpyAsync(data, values.data(), bytes(), cudaMemcpyHostToDevice, own));
    ok(cudaStreamSynchronize(own));
  }
  ~buffer() { cudaFree(data); }
  operator T*() const { return data; }
  std::size_t bytes() const { return size * sizeof(T); }

  /// The contents once the stream's work has finished.
  std::vector<T> read(cudaStream_t after) const {
    std::vector<T> values(size);
    ok(cudaMemcpyAsync(values.data(), data, bytes(), cudaMemcpyDeviceToHost, after));
    ok(cudaStreamSynchronize(after));
    return values;
  }

  std::size_t size;
  T* data = nullptr;
};

/// Holds a stream, by a host function, until it is opened or destroyed.
class gate : immovable {
 public:
  explicit gate(cudaStream_t held) {
    const cudaHostFn_t wait = [](void* future) {
      std::unique_ptr<std::future<void>> { static_cast<std::future<void>*>(future) } -> wait();
    };
    ok(cudaLaunchHostFunc(held, wait, new std::future<void>{opened_.get_future()}));
  }
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

/// Runs the body on a new thread, on the device, and returns the future of its result.
template <class Body>
auto in_background(Body body, int device = 0) {
  return std::async(std::launch::async, [body, device] {
    ok(cudaSetDevice(device));
    return body();
  });
}

template <class T>
bool still_blocked(const std::future<T>& call, std::chrono::milliseconds time = 100ms) {
  return call.wait_for(time) == std::future_status::timeout;
}

inline bool stays_busy(cudaStream_t on, std::chrono::milliseconds time = 100ms) {
  std::this_thread::sleep_for(time);
  return cudaStreamQuery(on) == cudaErrorNotReady;
}

inline ncclUniqueId new_id() {
  ncclUniqueId id{};
  ok(ncclGetUniqueId(&id));
  return id;
}

inline ncclResult_t async_error(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  ok(ncclCommGetAsyncError(comm, &state));
  return state;
}

/// The state of a non-blocking communicator once it is no longer in progress.
inline ncclResult_t settled(ncclComm_t comm) {
  support::eventually([&] { return async_error(comm) != ncclInProgress; });
  return async_error(comm);
}

inline int nccl_version() {
  int version = 0;
  ok(ncclGetVersion(&version));
  return version;
}

/// Calls a function that older headers do not declare.
template <class... Args>
ncclResult_t call_by_name(const char* name, Args... args) {
  return reinterpret_cast<ncclResult_t (*)(Args...)>(dlsym(RTLD_DEFAULT, name))(args...);
}

inline ncclResult_t sum_in_place(const buffer<>& x, ncclComm_t comm, cudaStream_t on) {
  return ncclAllReduce(x, x, x.size, ncclFloat, ncclSum, comm, on);
}

/// A send and a receive to oneself: with one rank, the only call that launches a kernel.
inline ncclResult_t send_to_self(const buffer<>& in, const buffer<>& out, ncclComm_t comm,
                                 cudaStream_t on) {
  ok(ncclGroupStart());
  ncclSend(in, in.size, ncclFloat, 0, comm, on);
  ncclRecv(out, out.size, ncclFloat, 0, comm, on);
  return ncclGroupEnd();
}

}  // namespace raw
