#pragma once

/// \file
/// Kernels of the program's own that communicate, by NCCL's device API. It wraps
/// `ncclDevCommCreate`, `ncclLsaBarrierSession` and `ncclGetPeerPointer`. This is the only header
/// that needs nvcc, and it calls the NCCL that the program is linked with, whatever the `Api`.

#include <ncclpp/communicator.hpp>
#include <ncclpp/detail/call/kernel_call.hpp>

#ifndef __CUDACC__
#error "ncclpp: device.cuh needs nvcc"
#endif
#if NCCL_VERSION_CODE < 22800
#error "ncclpp: device.cuh needs the headers of NCCL 2.28 or later"
#endif

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <nccl_device.h>
#pragma GCC diagnostic pop

NCCLPP_BEGIN_NAMESPACE

/// A device_communicator as a kernel takes it: by value.
class communicator_view {
 public:
  /// This rank, from 0.
  [[nodiscard]] __host__ __device__ int rank() const noexcept { return native_.rank; }
  /// The number of ranks.
  [[nodiscard]] __host__ __device__ int size() const noexcept { return native_.nRanks; }

  /// Holds this block until the block that uses the same `index` on each other rank has arrived.
  /// What any of them wrote before is then visible to all. Every thread of the block must call it,
  /// and no two blocks of a rank may use one index at a time. An index beyond
  /// device_requirements::barriers is a fault.
  ///
  /// After an abort it returns without the others, and what follows computes garbage.
  __device__ void barrier(unsigned index) const {
    if (index >= static_cast<unsigned>(native_.lsaBarrier.nBarriers)) __trap();
    ncclLsaBarrierSession<ncclCoopCta> session{ncclCoopCta{}, native_, ncclTeamTagLsa{}, index};
    session.sync(ncclCoopCta{}, ::cuda::memory_order_acq_rel);
  }

  /// The same, with the block's own number as the index.
  __device__ void barrier() const {
    barrier(blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z));
  }

  /// For a kernel that is launched with launch_config::start_early. Returns once the work before it
  /// on its stream has finished. Each thread must call it before it uses global memory or a
  /// barrier. Do not read what that work writes through a `__restrict__` pointer or `__ldg`,
  /// because the compiler may move such a read in front of the wait.
  __device__ void await_earlier_work() const noexcept {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
  }

  /// Whether the communicator has been aborted. A loop of your own that waits for another rank
  /// must end once this is true. It reads host memory, which is slow.
  [[nodiscard]] __device__ bool aborted() const noexcept { return *abort_flag_ != 0; }

  /// For NCCL's own device functions. Their waits end after an abort too, unless they are given a
  /// limit in cycles.
  [[nodiscard]] __host__ __device__ const ncclDevComm& native() const noexcept { return native_; }
  /// \copydoc native
  __host__ __device__ operator const ncclDevComm&() const noexcept { return native_; }

 private:
  friend class device_communicator;

  ncclDevComm native_{};
  const volatile std::uint32_t* abort_flag_ = nullptr;
};

/// A window as a kernel takes it: by value.
template <class T>
class window_view {
 public:
  /// The number of elements that each rank has.
  [[nodiscard]] __host__ __device__ std::size_t size() const noexcept { return size_; }

  /// This rank's elements.
  [[nodiscard]] __device__ T* data() const noexcept {
    return static_cast<T*>(ncclGetLocalPointer(native_, 0));
  }
  /// One of this rank's elements.
  [[nodiscard]] __device__ T& operator[](std::size_t index) const noexcept { return data()[index]; }

  /// The elements of `rank`, which may be this one. A rank that does not exist is a fault.
  [[nodiscard]] __device__ T* peer(int rank) const noexcept {
    if (rank < 0 || rank >= ranks_) __trap();
    return static_cast<T*>(ncclGetPeerPointer(native_, 0, rank));
  }

  /// For NCCL's own device functions.
  [[nodiscard]] __host__ __device__ ncclWindow_t native() const noexcept { return native_; }
  /// \copydoc native
  __host__ __device__ operator ncclWindow_t() const noexcept { return native_; }

 private:
  friend detail::access;

  window_view(void* native, std::size_t size, int ranks) noexcept
      : native_(static_cast<ncclWindow_t>(native)), size_(size), ranks_(ranks) {}

  ncclWindow_t native_;
  std::size_t size_;
  int ranks_;
};

/// What the kernels of a device_communicator need. All ranks must ask for the same.
struct device_requirements {
  int barriers = 128;  ///< One for each block that calls communicator_view::barrier.
};

/// What goes between `<<<` and `>>>`.
struct launch_config {
  /// The sizes are integers or dim3. Without a stream, the kernel goes onto the communicator's own.
  template <class Grid = dim3, class Block = dim3>
  launch_config(Grid grid, Block block, std::size_t shared = 0,
                const detail::optional_stream& on = {}, call_site from = call_site::current())
      : blocks(grid), threads(block), shared_bytes(shared), stream(on), where(from) {}

  /// The same launch, but the kernel may start before the one in front of it has finished, which
  /// makes launching it cheaper. It must call communicator_view::await_earlier_work. This is CUDA's
  /// programmatic dependent launch, and changes nothing before compute capability 9.
  [[nodiscard]] launch_config start_early() const noexcept {
    launch_config changed = *this;
    changed.early = true;
    return changed;
  }

  dim3 blocks;                     ///< In the grid.
  dim3 threads;                    ///< In a block.
  std::size_t shared_bytes;        ///< Of dynamic shared memory, for each block.
  detail::optional_stream stream;  ///< Where the kernel runs.
  call_site where;                 ///< The caller's file and line.
  bool early = false;              ///< See start_early().
};

namespace detail {

template <class T, class Api>
window_view<T> view_of_window(const window<T, Api>& memory, const error_context& context) {
  if (memory.empty()) refuse(context, "the window is empty or was moved from");
  const comm_state& comm = access::state(memory)->comm();
  if (!comm.usable()) comm.throw_if_unusable(context);
  require_nccl(since::abortable_device_waits, comm.version, "a window in a kernel", context);
  if (memory.native() == nullptr) {
    refuse<unsupported_error>(context, "the ranks' GPUs cannot map each other's memory");
  }
  return access::construct<window_view<T>>(memory.native(), memory.size(), comm.size);
}

template <class T>
inline constexpr bool is_window = false;
template <class T, class Api>
inline constexpr bool is_window<window<T, Api>> = true;

template <class T, class = void>
inline constexpr bool has_elements = false;
template <class T>
inline constexpr bool has_elements<T, std::void_t<if_buffer<T>>> = true;

/// Makes a kernel's parameter of an argument, and tells `call` of the memory that it stands for.
template <class Parameter, class Call, class Argument>
Parameter kernel_parameter(Call& call, Argument&& argument) {
  if constexpr (std::is_pointer_v<Parameter> && !std::is_same_v<Parameter, ncclWindow_t> &&
                has_elements<Argument>) {
    check_input<Argument>();
    using wanted = std::remove_pointer_t<Parameter>;
    const memory_view memory = view_of(argument, call.context());
    if constexpr (!std::is_same_v<element_of<Argument>, any_element>) {
      static_assert(std::is_convertible_v<pointee<Argument>*, Parameter>,
                    "ncclpp: the buffer's elements are not those of the kernel's parameter");
    } else if constexpr (!std::is_void_v<wanted>) {
      if (const datatype type = view_of_elements<plain<wanted>>(nullptr, 0).type;
          type != memory.type) {
        refuse(call.context(), "the kernel takes ", name_of(type), ", and was given ",
               name_of(memory.type));
      }
    }
    std::is_const_v<wanted> ? call.reads(memory) : call.writes(memory);
    return static_cast<Parameter>(memory.data);
  } else if constexpr (is_window<plain<Argument>>) {
    check_output<Argument>();
    call.writes(view_of(argument, call.context()));
    if (!argument.empty() && &access::state(argument)->comm() != &call.comm()) {
      refuse(call.context(), "the window belongs to another communicator");
    }
    return view_of_window(argument, call.context());
  } else {
    return std::forward<Argument>(argument);
  }
}

/// NCCL may write these from another thread, after the caller has given up.
struct device_setup {
  ncclDevCommRequirements requirements;
  bool needs_all_mapped;
  ncclDevComm made = {};
  const char* lacking = nullptr;  ///< Why nothing was made. It is the same on every rank.

#if NCCL_VERSION_CODE >= 22907
  static ncclDevCommRequirements no_requirements() noexcept {
    return NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  }

  ncclResult_t create(ncclComm_t handle) noexcept {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
    ncclCommProperties found = NCCL_COMM_PROPERTIES_INITIALIZER;
#pragma GCC diagnostic pop
    if (const ncclResult_t result = ncclCommQueryProperties(handle, &found)) return result;
    if (!found.deviceApiSupport || (needs_all_mapped && found.nLsaTeams != 1)) {
      lacking = "the ranks' GPUs cannot all map each other's memory. Try split_by_host()";
    } else if (requirements.lsaMultimem && !found.multimemSupport) {
      lacking = "these GPUs have no multimem";
    }
    return lacking != nullptr ? ncclSuccess : ncclDevCommCreate(handle, &requirements, &made);
  }

  /// NCCL's waits poll this field, but it fills that in only for its own kernels.
  [[nodiscard]] ncclDevComm with_abort_flag(std::uint32_t* flag) const noexcept {
    ncclDevComm copy = made;
    copy.abortFlag = flag;
    return copy;
  }
#else
  static ncclDevCommRequirements no_requirements() noexcept { return {}; }

  ncclResult_t create(ncclComm_t /*handle*/) noexcept {
    lacking = "aborting a kernel's waits needs a program built with NCCL 2.29.7 or later";
    return ncclSuccess;
  }

  [[nodiscard]] ncclDevComm with_abort_flag(std::uint32_t* /*flag*/) const noexcept { return made; }
#endif

  ncclResult_t destroy(ncclComm_t handle) const noexcept {
    return lacking != nullptr ? ncclSuccess : ncclDevCommDestroy(handle, &made);
  }
};

}  // namespace detail

/// Lets the program's kernels synchronise with those of the other ranks, in a way that an abort of
/// the communicator ends. Move-only.
///
/// The destructor waits for the communicator's work under the deadline. It may outlive the
/// communicator, and then does nothing.
class device_communicator {
 public:
  /// An empty one, to assign to.
  device_communicator() noexcept = default;

  /// A collective on an owning communicator. It blocks under the deadline, so it cannot be in a
  /// group, and each rank of a team needs a thread. Throws unsupported_error before NCCL 2.29.7, on
  /// an older NCCL than the program was built with, and unless all ranks can map each other's
  /// memory. It also throws usage_error, and the communicator's failure.
  explicit device_communicator(const communicator_base& comm, device_requirements wanted = {},
                               call_site where = call_site::current()) {
    ncclDevCommRequirements requirements = detail::device_setup::no_requirements();
    requirements.lsaBarrierCount = wanted.barriers;
    create(comm, {requirements, /*needs_all_mapped=*/true}, where);
  }

  /// The same with NCCL's ncclDevCommRequirements, for its other device functions. The ranks may
  /// then be on several hosts, but barriers and peer pointers reach only those that map each other.
  template <class Native,
            std::enable_if_t<std::is_same_v<Native, ncclDevCommRequirements>, int> = 0>
  device_communicator(const communicator_base& comm, const Native& requirements,
                      call_site where = call_site::current()) {
    create(comm, {requirements, /*needs_all_mapped=*/false}, where);
  }

  /// \cond
  device_communicator(device_communicator&&) noexcept = default;
  device_communicator& operator=(device_communicator&& other) noexcept {
    device_communicator taken{std::move(other)};
    state_.swap(taken.state_);
    view_ = taken.view_;
    return *this;
  }
  ~device_communicator() { detail::drop_behind_calls(std::move(state_)); }
  /// \endcond

  /// Launches `kernel` as a collective of the communicator: it has a deadline, is in the history,
  /// and can be captured. Its first parameter gets the communicator_view, and the others get the
  /// `arguments`. A window becomes its window_view, and a buffer its pointer. Those are the
  /// kernel's outputs, which a failure marks, unless the pointer is to const.
  ///
  /// Throws as any call does, and usage_error in a group. If CUDA refuses the launch, the
  /// communicator fails with that cuda_error.
  template <class... Parameters, class... Arguments>
  void launch(const launch_config& config, void (*kernel)(communicator_view, Parameters...),
              Arguments&&... arguments) const {
    static_assert(sizeof...(Parameters) == sizeof...(Arguments),
                  "ncclpp: pass an argument for each of the kernel's parameters but the first");
    detail::kernel_call<sizeof...(Arguments)> call{checked({"kernel", config.where}), config.stream,
                                                   config.where};
    const auto submit = [&](Parameters... parameters) {
      void* addresses[] = {const_cast<communicator_view*>(&view_), &parameters...};
      call.submit([&](cudaStream_t stream) {
        return state_->launcher(reinterpret_cast<const void*>(kernel), config.blocks,
                                config.threads, addresses, config.shared_bytes, stream,
                                config.early);
      });
    };
    submit(detail::kernel_parameter<Parameters>(call, std::forward<Arguments>(arguments))...);
  }

  /// For a kernel that the program launches itself, which an abort frees too. It has a deadline
  /// only in communicator_base::wait, for which it must be on the communicator's stream or on the
  /// one given. From now on a failure marks all of the communicator's windows, arenas, streams and
  /// outputs. Throws usage_error, and the communicator's failure.
  [[nodiscard]] communicator_view view(call_site where = call_site::current()) const {
    detail::comm_state& comm = *checked({"view", where});
    comm.expect_unseen_kernels(comm.context("view", where));
    return view_;
  }

 private:
  void create(const communicator_base& comm, const detail::device_setup& wanted, call_site where) {
    const detail::shared_state& owner = detail::access::state(comm);
    const detail::comm_state& base = detail::owned(owner, "device_communicator", where);
    const error_context context = base.context("device_communicator", where);
    detail::require_nccl(NCCL_VERSION_CODE, base.version, "this program's device code", context);
    const auto setup = std::make_shared<detail::device_setup>(wanted);
    state_ = std::make_shared<detail::device_resources>(
        owner, wanted.requirements.lsaBarrierCount,
        [setup](ncclComm_t handle) { return setup->create(handle); },
        [setup](ncclComm_t handle) { return setup->destroy(handle); }, where);
    if (setup->lacking != nullptr) {
      state_.reset();
      detail::refuse<unsupported_error>(context, setup->lacking);
    }
    view_.native_ = setup->with_abort_flag(state_->abort_flag());
    view_.abort_flag_ = state_->abort_flag();
  }

  [[nodiscard]] const detail::shared_state& checked(const error_context& context) const {
    if (!state_) detail::refuse(context, "the device communicator is empty or was moved from");
    return state_->shared_comm();
  }

  std::shared_ptr<detail::device_resources> state_;
  communicator_view view_;
};

template <class T, class Api>
window_view<T> window<T, Api>::view(call_site where) const {
  const window_view<T> made = detail::view_of_window(*this, {"view", where});
  state_->comm().expect_unseen_kernels(state_->comm().context("view", where));
  return made;
}

NCCLPP_END_NAMESPACE
