#pragma once

/// \file
/// Controls for the simulator of the CUDA runtime and NCCL (link `ncclpp::sim`).
///
/// Every function is thread-safe and affects this process only. A device is an ordinal as CUDA
/// shows it. A function is named as the manual spells it ("cudaMalloc", "ncclAllReduce"), with no
/// `_v2` or `_ptsz` suffix. An unknown device, function or handle throws std::invalid_argument.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
/// Returns 1. A program that may or may not be on the simulator can look it up with dlsym.
extern "C" int ncclpp_simulator();

namespace ncclpp::sim {

/// Stands for every device.
inline constexpr int any_device = -1;

// ---- The machine ----

/// Starts afresh, as the environment describes: no resources, contexts, faults or counts, and no
/// current device on any thread. Old handles are dead. Call it while no other thread uses CUDA.
void reset();
/// The same, with this many GPUs, all visible.
void reset(int devices);

/// The states of the CUDA driver.
enum class driver { working, missing, no_gpu, too_old };

/// Makes CUDA fail as it does with that driver.
void set_driver(driver state);
/// Sets the CUDA version that the driver reports (12040). cudaStreamGetDevice needs 12080.
void set_driver_version(int version);
/// Sets the version that NCCL reports (22105). Newer functions and types then refuse, and behaviour
/// that changed between releases follows the version, as in docs/internals/simulator.md.
void set_nccl_version(int code);

/// Sets the name in the device's properties.
void set_device_name(int device, std::string_view name);
/// Sets an attribute, and the property that mirrors it. The defaults are an H100's. Devices with
/// one cudaDevAttrPciBusId are partitions of one GPU, each with its own UUID.
void set_device_attribute(int device, cudaDeviceAttr attribute, int value);
/// Sets the device's capacity (80 GiB by default), and how much of it other processes hold.
void set_device_memory(int device, std::size_t total, std::size_t held_by_others = 0);
/// Gives ranks on this device their own NCCL_HOSTID, so that one process can play several hosts.
void set_host_id(int device, std::string_view id);

/// Says whether `from` can access `to`. Either may be any_device. By default all pairs can.
void set_peer_capable(int from, int to, bool capable);
/// Sets how many peers one device can enable. By default there is no limit.
void set_peer_limit(int peers);
/// Makes a new stream take the handle of the last one destroyed, as the real runtime may.
void reuse_stream_handles(bool reuse = true);

// ---- Faults ----

/// Makes the nth next call of `function` return `code` (a cudaError_t or ncclResult_t) and do
/// nothing. A function that frees, destroys, aborts or ends something still does so, which lets a
/// sweep look for leaks; a failed ncclGroupEnd drops the group's calls, and a failed
/// ncclCommDestroy frees nothing, as in NCCL.
void fail(std::string_view function, int code, int nth = 1);
/// Fails the nth next call of any function that can fail, for a sweep over n.
void fail_any(int nth, cudaError_t cuda_code = cudaErrorUnknown,
              ncclResult_t nccl_code = ncclSystemError);
/// Like fail_any, but counts the calling thread's calls only.
void fail_any_on_this_thread(int nth, cudaError_t cuda_code = cudaErrorUnknown,
                             ncclResult_t nccl_code = ncclSystemError);
/// The function that the latest fail or fail_any hit; empty if it has not fired.
std::string failed_function();
/// Drops the failures that have not fired.
void cancel_failures();

/// A stuck driver: calls of `function` block until release(), whatever is aborted. With a device,
/// only calls that name it or, naming none, are made while it is current. "*" is every function.
void hang(std::string_view function, int device = any_device);
/// Work put on the stream from now on waits until release(), as if behind an endless kernel.
void hold(cudaStream_t stream);
/// A hung transport: NCCL kernels on the device run until release() or an abort.
void stall_collectives(int device = any_device);
/// A slow transport: each NCCL kernel on the device takes at least this long. Zero ends it.
void delay_collectives(std::chrono::milliseconds delay, int device = any_device);
/// Copies from one device to another do not finish until release().
void stall_peer_copies(int from, int to);
/// Ends every hang, hold and stall.
void release();
/// Ends the hangs of one function.
void release(std::string_view function);
/// Ends the holds on one stream.
void release(cudaStream_t stream);
/// Waits until a thread is blocked inside `function`, for whatever reason. False on timeout.
bool wait_until_blocked(std::string_view function,
                        std::chrono::milliseconds timeout = std::chrono::seconds{10});
/// Makes freeing a communicator wait until its ranks in other processes of the same host have
/// finalized, been freed or exited, as NCCL does on some topologies.
void teardown_waits_for_peers(bool waits = true);

/// Gives the communicator an asynchronous error. Its kernels then run until it is aborted.
void inject_async_error(ncclComm_t comm, ncclResult_t code = ncclRemoteError);
/// The same for every communicator on a device, without taking its handle.
void inject_async_error_on(int device, ncclResult_t code = ncclRemoteError);
/// A sticky fault: the device drops its work, and calls that need its context return `code`.
void inject_device_fault(int device, cudaError_t code = cudaErrorIllegalAddress);
/// The device falls off the bus: it is still counted, but all else gives cudaErrorUnknown.
void lose_device(int device);
/// Flips bits in copies and NCCL traffic from one device to another.
void corrupt_peer_copies(int from, int to);

// ---- Kernels ----

namespace detail {

void set_replacement(const void* kernel, std::initializer_list<std::size_t> parameter_sizes,
                     std::function<void(void**)> function);
void* translate_pointer(const void* pointer);

}  // namespace detail

/// How a kernel was launched.
struct kernel_launch {
  dim3 grid;                     ///< blocks in the grid
  dim3 block;                    ///< threads in a block
  std::size_t shared_bytes = 0;  ///< of dynamic shared memory
  int device = 0;                ///< the GPU that runs it
};

/// In a kernel's replacement: the launch that it stands for. Elsewhere it throws std::logic_error.
kernel_launch current_launch();

/// In a kernel's replacement: where the host can read and write the memory at `device_pointer`. It
/// is for pointers that are not parameters, such as those in a struct. One that the GPU cannot
/// access ends the replacement with cudaErrorIllegalAddress. Elsewhere it throws std::logic_error.
template <class T>
T* host_pointer(T* device_pointer) {
  const volatile void* const address = device_pointer;
  return static_cast<T*>(detail::translate_pointer(const_cast<const void*>(address)));
}

namespace detail {

template <class T>
decltype(auto) host_argument(void* stored) {
  if constexpr (std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>) {
    return host_pointer(*static_cast<T*>(stored));
  } else {
    return *static_cast<T*>(stored);
  }
}

template <class... Parameters, class Function, std::size_t... Index>
void call_replacement(const Function& function, [[maybe_unused]] void** arguments,
                      std::index_sequence<Index...> /*indices*/) {
  function(host_argument<Parameters>(arguments[Index])...);
}

}  // namespace detail

/// Runs `function` on the host for each later launch of `kernel`, a `__global__` function. A launch
/// of a kernel that has no replacement fails with cudaErrorNotSupported.
///
/// `function` is called once for the whole grid, in stream order, on a thread of the simulator, and
/// possibly for several launches at once. It gets the kernel's arguments, with host_pointer applied
/// to each pointer. It must not call CUDA. If it throws, the GPU has cudaErrorLaunchFailure.
/// reset() keeps replacements.
template <class... Parameters, class Function>
void replace_kernel(void (*kernel)(Parameters...), Function function) {
  static_assert(std::is_invocable_v<const Function&, Parameters...>,
                "ncclpp: the replacement must take the kernel's parameters, and not be mutable");
  detail::set_replacement(reinterpret_cast<const void*>(kernel), {sizeof(Parameters)...},
                          [function = std::move(function)](void** arguments) {
                            detail::call_replacement<Parameters...>(
                                function, arguments, std::index_sequence_for<Parameters...>{});
                          });
}

// ---- Observation ----

/// Calls since reset(), of one function or (with no name) of all.
std::uint64_t calls(std::string_view function = {});
/// The same, for the calling thread only.
std::uint64_t calls_on_this_thread(std::string_view function = {});

/// What the program has created and not released.
struct resources {
  std::size_t allocations = 0;    ///< device, pool, managed, pinned and NCCL memory
  std::size_t streams = 0;        ///< not the default streams
  std::size_t events = 0;         ///< timed or not
  std::size_t graphs = 0;         ///< graphs and executable graphs
  std::size_t communicators = 0;  ///< ranks, until the last one in the process is freed
  std::size_t registrations = 0;  ///< NCCL buffers and windows, and cudaHostRegister
  std::size_t ops = 0;            ///< pre-multiplied sums

  /// All of them together.
  [[nodiscard]] std::size_t total() const {
    return allocations + streams + events + graphs + communicators + registrations + ops;
  }
};
/// Counts them.
resources live();

/// Calls that would be undefined on real hardware: a dead handle, a double free, a communicator
/// freed under a thread that is using it. Each is also reported on standard error.
std::size_t misuses();
/// Whether this process has made the device's primary context.
bool has_context(int device);
/// Whether access is on, whoever enabled it.
bool peer_access_enabled(int from, int to);
/// The calling thread's depth of ncclGroupStart.
int group_depth();
/// True while this thread runs the simulator's code. Safe to call from operator new, so that a
/// test can count only its own allocations.
bool inside() noexcept;

}  // namespace ncclpp::sim
#pragma GCC visibility pop
