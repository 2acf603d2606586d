// What every API function passes through: counting, injected faults, and the state of the process
// and of the calling thread.
#pragma once

#include <map>
#include <vector>

#include "core.hpp"
#include "group.hpp"

/// Marks a definition as part of the C API.
#define NCCLPP_SIM_API extern "C" __attribute__((visibility("default")))

namespace ncclpp::sim::detail {

struct stream_state;

struct function_record {
  std::string name;
  std::size_t index = 0;
  bool releases = false;  ///< does its work even when made to fail
};

/// Finds or makes the record of a function.
const function_record& function_named(std::string_view name);

struct thread_state {
  std::uintptr_t id = next_id();
  std::uintptr_t machine = 0;  ///< the machine that the rest belongs to
  int device = 0;
  bool bound = false;  ///< whether the device's context is current
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  std::map<int, std::shared_ptr<stream_state>> own_streams;
  open_group group;
  std::vector<cudaLaunchConfig_t> configurations;  ///< of launches by <<<>>> that have begun
  std::vector<std::uint64_t> calls;
  const function_record* function = nullptr;  ///< the call in progress
  int injected = 0;                           ///< the code that it must return
};

thread_state& this_thread();

/// Whether the call in progress came by a _ptsz or _ptds name. Needs no lock.
bool& per_thread_default() noexcept;

/// Reports behaviour that would be undefined on real hardware.
void misuse(std::string_view what);

/// Keeps the text for ncclGetLastError.
void warn(const std::string& text);
const char* last_warning();
/// Warns, then throws.
[[noreturn]] void refuse(ncclResult_t code, const std::string& text);

inline void check_pointer(const void* argument) {
  if (argument == nullptr) refuse(ncclInvalidArgument, "an argument is NULL");
}

/// Throws unless CUDA works in this process.
void require_driver();
bool in_forked_child();

/// A borrowed callable, which unlike std::function never allocates.
class body_ref {
 public:
  template <class Body>
  body_ref(const Body& body)
      : body_{&body}, call_{[](const void* b) { (*static_cast<const Body*>(b))(); }} {}
  void operator()() const { call_(body_); }

 private:
  const void* body_;
  void (*call_)(const void*);
};

/// Runs the body, and turns what it throws into NCCL's result.
ncclResult_t guarded(body_ref body);

/// Runs the body of a collective or transfer. An error may fail a non-blocking communicator.
void run_data_call(comm_state& comm, body_ref body);

inline constexpr int current_device = -1;

/// Runs the body of a CUDA runtime function. `device` is the one that the call names.
cudaError_t cuda_call(const char* name, body_ref body, int device = current_device);
/// The same for a function that works without a driver.
cudaError_t driverless_call(const char* name, body_ref body);
/// The same for a driver function, which leaves the last-error slot alone.
cudaError_t driver_call(const char* name, body_ref body);
/// Runs the body of a function that cannot fail.
void plain_call(const char* name, body_ref body);
/// Runs the body of an NCCL function that first appeared in version `since`.
ncclResult_t nccl_call(const char* name, body_ref body, int since = 0);
/// The same for a function that joins a group: its failure poisons the group, and outside one it
/// is a group of its own.
ncclResult_t grouped_call(const char* name, body_ref body, int since = 0);

}  // namespace ncclpp::sim::detail
