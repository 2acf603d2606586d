#pragma once

/// \file
/// The call_ops of a borrowed handle. Nothing tracks its calls, so they go straight to NCCL.

#include <ncclpp/detail/call/group_order.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT inline void submit_borrowed(comm_state& comm, call_range calls, nccl_group* group) {
  const batch only{&comm, calls};
  device_scope gpu{comm.api};
  if (comm.driver.applies()) gpu.assume(comm.device);
  launch_calls({&only, 1}, group, gpu);
}

inline void submit_several_borrowed(batch_range batches, nccl_group& group) {
  device_scope gpu{batches.first->comm->api};
  launch_calls(batches, &group, gpu);
  open_group::current()->finish_steps(batches, gpu);
}

inline void run_setup_borrowed(comm_state& comm, const setup_call& call) {
  const error_context context = comm.context(name_of(call.kind), call.where);
  const device_scope scope{comm.api, comm.device, context};
  ncclResult_t result = call.run();
  if (!is_error(result)) result = comm.await_nccl(comm.timeout);
  if (result == ncclInProgress) refuse<timeout_error>(context, "timed out");
  check(comm.api, result, call.nccl_function, context);
}

/// Throws at the deadline. The kernels then keep running, because only the owner may abort.
inline void wait_borrowed(comm_state& comm, const stream_info* stream,
                          std::optional<milliseconds> given, const error_context& context) {
  const milliseconds limit = given.value_or(comm.timeout);
  const device_scope scope{comm.api, comm.device, context};
  check_waitable(*stream, context);
  const relaxed_capture relaxed{comm.api};
  cudaError_t code = cudaErrorNotReady;
  const auto done = [&] {
    const ncclResult_t state = comm.async_state();
    if (state == ncclInProgress) return false;
    if (state != ncclSuccess) throw_fault(asynchronous_fault(comm, state, context));
    code = comm.api.cudaStreamQuery(stream->handle);
    return code != cudaErrorNotReady;
  };
  if (poll_until(done, limit)) return finish_wait(*stream, code, "cudaStreamQuery", context);
  refuse<timeout_error>(context, "timed out after ", limit,
                        ". The communicator is borrowed, so its work is still on the GPU: its "
                        "owner must call ncclCommAbort");
}

/// A reference may be gone before its calls have run, and its destructor must not wait for them.
class borrowed_comm : public comm_state {
 public:
  using comm_state::comm_state;
  borrowed_comm(const borrowed_comm&) = delete;
  borrowed_comm& operator=(const borrowed_comm&) = delete;

  ~borrowed_comm() {
    if (last_use_.handle == nullptr && staging == nullptr) return;
    if (in_forked_child() || driver.context_is_gone(device)) staging = last_use_.handle = nullptr;
    if (last_use_.handle == nullptr) return;
    release_on(api, device, [this] {
      try {
        const error_context context{"communicator_ref", {}};
        const auto behind = make_stream(api, device, 0, context);
        NCCLPP_CALL(api, context, cudaStreamWaitEvent, behind->handle, last_use_.handle, 0U);
        if (pooled_ != nullptr) NCCLPP_CALL(api, context, cudaFreeAsync, pooled_, behind->handle);
      } catch (const std::exception&) {
        // A leak does less harm than freeing what the GPU will use.
      }
      return api.cudaEventDestroy(last_use_.handle);
    });
  }

  /// See call_ops::use_scratch. The memory comes from the pool, and is freed behind its last use.
  static void use_scratch(comm_state& state, const stream_info& stream,
                          function_ref<void(char*)> use, const error_context& context) {
    auto& self = static_cast<borrowed_comm&>(state);
    const api_table& api = self.api;
    const device_scope scope{api, self.device, context};
    if (is_capturing(api, stream.handle, context) || in_raw_group()) {
      return use(self.permanent_page(context));
    }
    const relaxed_capture relaxed{api};
    watch_for_fork();
    event_state& last = self.last_use_;
    if (last.handle == nullptr) {
      last.device = self.device;
      NCCLPP_CALL(api, context, cudaEventCreateWithFlags, &last.handle, cudaEventDisableTiming);
    }
    if (self.pooled_ == nullptr) {
      NCCLPP_CALL(api, context, cudaMallocAsync, &self.pooled_, scratch_size, stream.handle);
    } else if (last.stream != stream.identify()) {
      NCCLPP_CALL(api, context, cudaStreamWaitEvent, stream.handle, last.handle, 0U);
    }
    const stream_dependency note_use{&api, stream, &last, {nullptr}, context};
    try {
      use(static_cast<char*>(self.pooled_));
    } catch (...) {
      succeeded(api, api.cudaEventRecord(last.handle, stream.handle));
      throw;
    }
    add_dependency(note_use);
  }

 private:
  /// For a call that runs at a time that ncclpp cannot know. It is pinned host memory that is never
  /// freed, so its address stays ncclpp's even if cudaDeviceReset unpins it. Each GPU has its own.
  NCCLPP_COLD char* permanent_page(const error_context& context) const {
    constexpr std::size_t page_size = 65536;
    constexpr int most_gpus = 256;
    static std::mutex mutex;
    static void* pages[most_gpus] = {};
    const relaxed_capture relaxed{api};
    const std::lock_guard lock{mutex};
    void*& page = pages[device % most_gpus];
    if (page == nullptr) page = ::operator new (page_size, std::align_val_t{page_size});
    cudaPointerAttributes found{};
    NCCLPP_CALL(api, context, cudaPointerGetAttributes, &found, page);
    if (found.type == cudaMemoryTypeUnregistered) {
      check(api,
            cudaHostRegister(page, page_size, cudaHostRegisterPortable | cudaHostRegisterMapped),
            "cudaHostRegister", context);
      NCCLPP_CALL(api, context, cudaPointerGetAttributes, &found, page);
    }
    return static_cast<char*>(found.devicePointer);
  }

  void* pooled_ = nullptr;
  event_state last_use_;
};

template <class = void>  // Compiled only where it is used.
shared_state borrow(const api_table& api, ncclComm_t handle, call_site where) {
  const error_context context{"communicator_ref", where};
  check_timeout_variables(context);
  auto comm = std::make_shared<borrowed_comm>(
      api,
      call_ops{submit_borrowed, submit_several_borrowed, run_setup_borrowed, wait_borrowed,
               borrowed_comm::use_scratch, launch_with_helpers, require_captured, &group_order<>});
  comm->attach(handle, default_timeout("NCCLPP_CONNECT_TIMEOUT"), context);
  find_group_depth(api);
  comm->driver.enable(api, comm->device);
  comm->timeout = default_timeout("NCCLPP_TIMEOUT");
  return comm;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
