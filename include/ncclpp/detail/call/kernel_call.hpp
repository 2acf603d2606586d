#pragma once

/// \file
/// The part of device.cuh that needs neither nvcc nor NCCL's device headers: the life of a device
/// communicator, and the launch of the program's kernel as a call.

#include <ncclpp/detail/call/symmetric_memory.hpp>
#include <ncclpp/detail/cuda/kernel_launcher.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

namespace since {
inline constexpr int abortable_device_waits = 22907;
}  // namespace since

/// The word that the program's kernels poll while they wait: see comm_state::kernel_abort_flag. It
/// is in host memory, so that an abort can set it while the driver is blocked.
inline std::uint32_t* make_kernel_abort_flag(comm_state& comm, const error_context& context) {
  std::uint32_t* flag = comm.kernel_abort_flag;
  if (flag != nullptr) return flag;
  void* const memory = allocate_pinned(comm.api, device{comm.device}, sizeof *flag, context);
  auto* const made = new (memory) std::uint32_t{0};
  if (comm.kernel_abort_flag.compare_exchange_strong(flag, made)) return made;
  free_pinned(comm.api, comm.device, made, sizeof *made);
  return flag;
}

/// Owns what `ncclDevCommCreate` has made. NCCL frees that itself with the communicator, so this
/// does nothing once that has failed or closed.
class device_resources {
 public:
  /// Runs on a thread of ncclpp's, and must own what it touches: see setup_call::run.
  using step = std::function<ncclResult_t(ncclComm_t)>;

  /// A collective, which blocks. The ranks compare their numbers of `barriers`.
  device_resources(shared_state owner, int barriers, const step& create, step destroy,
                   call_site where)
      : comm_(std::move(owner)), destroy_(std::move(destroy)) {
    comm_state& comm = owned(comm_, "device_communicator", where);
    const error_context context = comm.context("device_communicator", where);
    comm.throw_if_unusable(context);
    refuse_inside_group(context);
    require_nccl(since::abortable_device_waits, comm.version, "aborting a kernel's waits", context);
    if (barriers < 0) refuse<size_error>(context, "there cannot be ", barriers, " barriers");
    comm.orders_streams = true;
    abort_flag_ = make_kernel_abort_flag(comm, context);
    const auto count = static_cast<std::size_t>(barriers);
    compare_with_peers(comm, call_kind::device_communicator,
                       view_of_elements<std::uint32_t>(nullptr, count), 0, where);
    // NCCL keeps the barriers in a window.
    comm.ops.run_setup(comm, {call_kind::register_window, "ncclDevCommCreate", where,
                              [&comm, create] { return create(comm.handle); }});
  }

  device_resources(const device_resources&) = delete;
  device_resources& operator=(const device_resources&) = delete;

  /// Waits for the communicator's work under the deadline.
  ~device_resources() {
    try {
      const auto run = [&comm = *comm_, destroy = destroy_] {
        await_unseen_kernels(comm);
        return destroy(comm.handle);
      };
      comm_->owner->deregister(*comm_, {call_kind::deregister, "ncclDevCommDestroy", {}, run},
                               std::uncaught_exceptions() > 0);
    } catch (const std::exception&) {
      // Then it is freed with the communicator.
    }
  }

  [[nodiscard]] const shared_state& shared_comm() const noexcept { return comm_; }
  [[nodiscard]] std::uint32_t* abort_flag() const noexcept { return abort_flag_; }

  kernel_launcher launcher;  ///< Guarded by the communicator's call lock.

 private:
  shared_state comm_;
  step destroy_;
  std::uint32_t* abort_flag_ = nullptr;
};

/// Launches the kernel on a stream, and returns CUDA's result.
using kernel_starter = function_ref<cudaError_t(cudaStream_t)>;

/// If CUDA refuses the kernel, this fails the communicator: the other ranks wait for it.
inline ncclResult_t launch_kernel(comm_state& comm, const pending_call& call) {
  const cudaError_t code = (*static_cast<const kernel_starter*>(call.in))(call.stream_handle);
  check(comm.api, code, "cuLaunchKernelEx", comm.context("kernel", call.where));
  return ncclSuccess;
}

inline constexpr call_descriptor kernel_descriptor{call_kind::kernel, launch_kernel};

/// Checks the buffers of a kernel, of which there are at most `Buffers`, and then submits it. A
/// call has one input and one output, so the others go into parts that launch nothing.
template <std::size_t Buffers>
class kernel_call {
 public:
  /// It refers to `comm` and `stream`, which must outlive it.
  kernel_call(const shared_state& comm, const optional_stream& stream, call_site where)
      : checks_(comm, kernel_descriptor, stream, where) {
    if (current_thread.group != nullptr || in_raw_group()) {
      refuse(context(),
             "a kernel cannot be in a group, because it would run before the calls there");
    }
    mark_own_deferred_calls("kernel", where);
  }

  [[nodiscard]] comm_state& comm() const noexcept { return checks_.comm(); }
  [[nodiscard]] error_context context() const noexcept { return checks_.context(); }

  void reads(const memory_view& in) {
    checks_.reads(in);
    calls_[inputs_++].memory.read = in.range();
  }

  void writes(const memory_view& out) {
    checks_.writes(out);
    calls_[outputs_++].memory.written = out.range();
  }

  void submit(kernel_starter start) {
    const std::size_t buffers = inputs_ > outputs_ ? inputs_ : outputs_;
    const call_range calls{calls_, buffers != 0 ? buffers : 1};
    for (pending_call& call : calls) {
      call.part = &call != calls.first;
      call.kind = call_kind::kernel;
      call.where = context().where;
      call.state = call_state::enqueued;
      call.launch = call.part ? launch_nothing : launch_kernel;
      call.in = &start;
      call.set_stream(checks_.stream());
    }
    comm().ops.submit(comm(), calls, nullptr);
  }

 private:
  call_builder checks_;
  pending_call calls_[Buffers != 0 ? Buffers : 1];
  std::size_t inputs_ = 0;
  std::size_t outputs_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
