#pragma once

#include <ncclpp/collectives/count_list.hpp>
#include <ncclpp/collectives/history.hpp>
#include <ncclpp/detail/call/call_builder.hpp>

NCCLPP_BEGIN_NAMESPACE

class registration;
template <class Api>
class basic_bucket;
template <class T, class Api = linked_api>
class window;
class work;
struct memory_usage;

/// What a window is for.
enum class window_kind : int {
  plain = 0,
  symmetric = 1,  ///< Every rank passes the same offsets, which allows NCCL's fastest kernels.
};

/// The members that communicators and references to them have in common. A function that takes a
/// `const communicator_base&` accepts either, of any `Api`.
///
/// Unless it says otherwise, each member may be called from any thread (on a borrowed handle, from
/// one at a time), and throws usage_error on an empty or closed communicator. The members that only
/// describe it (rank, size, name, peers, device, stream, timeout, history) still answer after
/// close().
///
/// Each collective and transfer is enqueued on `stream`, or on the communicator's own, and returns
/// without waiting for the GPU. NCCL may block while it connects to other ranks; the deadline
/// covers that. A call throws a usage_error if its arguments are wrong, with nothing enqueued, and
/// the communicator's failure if it has one. Buffers must live until the call has finished. One
/// that a rank does not use may be no_buffer, empty or real.
///
/// Each call is defined in the file of its name in this folder.
class communicator_base {
 public:
  /// This rank, from 0.
  [[nodiscard]] int rank(call_site where = call_site::current()) const {
    return detail::checked(state_, "rank", where).rank;
  }

  /// The number of ranks.
  [[nodiscard]] int size(call_site where = call_site::current()) const {
    return detail::checked(state_, "size", where).size;
  }

  /// Its name in reports: that of its mesh axis, or options::comm_name. Otherwise it is "world", or
  /// for a child one such as "world/split2:1", from the split's number as a call and its colour.
  [[nodiscard]] const std::string& name(call_site where = call_site::current()) const {
    return detail::checked(state_, "name", where).name;
  }

  /// This rank's number in its *world*: the communicator that this one was split or shrunk from,
  /// directly or not, or else itself. Recovering or growing a world numbers its ranks anew.
  [[nodiscard]] int world_rank(call_site where = call_site::current()) const {
    return detail::checked(state_, "world_rank", where).world_rank;
  }

  /// Who each rank is, by rank. This is no collective.
  [[nodiscard]] const std::vector<peer>& peers(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::checked(state_, "peers", where);
    const std::lock_guard lock{comm.peers_mutex};
    if (!comm.peers.empty()) return comm.peers;
    std::vector<peer> found(static_cast<std::size_t>(comm.size));
    if (comm.owner != nullptr) comm.owner->find_peers(comm, found);
    for (int r = 0; comm.owner == nullptr && r < comm.size; ++r) {
      found[static_cast<std::size_t>(r)].world_rank = r;
    }
    return comm.peers = std::move(found);
  }

  /// A collective that lists the ranks by how long they have kept others waiting since it was last
  /// called, the slowest first. It counts the calls of the whole world, so a rank that is late only
  /// because it waited elsewhere is not named. It waits, and needs an owning communicator.
  [[nodiscard]] std::vector<straggler> stragglers(call_site where = call_site::current()) const {
    const detail::comm_state& comm = detail::owned(state_, "stragglers", where);
    return comm.owner->stragglers(state_, comm.context("stragglers", where));
  }

  /// This rank's GPU.
  [[nodiscard]] ncclpp::device device(call_site where = call_site::current()) const {
    return ncclpp::device{detail::checked(state_, "device", where).device};
  }

  /// The stream of calls that name none. It does not order itself against the default stream, and
  /// lives until the communicator is destroyed. A borrowed handle has none: usage_error.

  [[nodiscard]] stream_ref stream(call_site where = call_site::current()) const {
    return detail::access::construct<stream_ref>(
        detail::optional_stream{}.on(detail::checked(state_, "stream", where), "stream", where));
  }

  /// NCCL's handle, for raw calls. From now on a failure frees it only in close() or the
  /// destructor, and calls are no longer compared between ranks unless options::check_calls is set.

  [[nodiscard]] ncclComm_t native(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::checked(state_, "native", where);
    if (comm.owner != nullptr) comm.owner->take_native(comm, comm.context("native", where));
    return comm.handle;
  }

  /// Whether it refers to a communicator that has not been closed.
  explicit operator bool() const noexcept { return state_ && !state_->closed(); }

  /// Blocks until all that it has enqueued is done, on whatever stream. Throws its failure, and
  /// usage_error in a group or capture, or on a borrowed handle.
  void wait(call_site where = call_site::current()) const { wait_for({}, {}, where); }

  /// The same, with `timeout` in place of the communicator's. If it expires, the communicator
  /// fails. A first call blocks while NCCL connects, and only set_timeout() before it covers that.
  void wait(std::chrono::milliseconds timeout, call_site where = call_site::current()) const {
    wait_for({}, timeout, where);
  }

  /// Blocks until all that is on `stream` is done, under the deadline. This also covers raw NCCL
  /// calls and the program's own graphs. On a borrowed handle a timeout_error frees nothing.
  void wait(stream_ref stream, call_site where = call_site::current()) const {
    wait_for(stream, {}, where);
  }

  /// The same, with `timeout` in place of the communicator's.
  void wait(stream_ref stream, std::chrono::milliseconds timeout,
            call_site where = call_site::current()) const {
    wait_for(stream, timeout, where);
  }

  /// The call, group or graph launch that it enqueued last, from whatever thread. Before the first,
  /// the result is done. It does not throw the communicator's failure: the result does. Throws
  /// usage_error in a group, after a captured call, and on a borrowed handle.
  [[nodiscard]] work last_work(call_site where = call_site::current()) const;

  /// Waits as wait() does, and then until the other ranks are known to have made the same calls.
  /// Use it before a checkpoint. The others need not call it. Throws call_mismatch_error, what
  /// wait() throws, and usage_error if this communicator's calls are not compared.
  void verify(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::owned(state_, "verify", where);
    comm.owner->verify(comm, comm.context("verify", where));
  }

  /// Throws its failure, if it has failed. Does not wait for the GPU.
  void check(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::checked(state_, "check", where);
    const error_context context = comm.context("check", where);
    if (comm.owner != nullptr) return comm.owner->check(comm, context);
    const ncclResult_t state = comm.async_state();
    if (detail::is_error(state)) detail::throw_fault(asynchronous_fault(comm, state, context));
  }

  /// Whether it has failed. Never throws.
  [[nodiscard]] bool failed() const noexcept {
    if (!state_) return false;
    return state_->owner != nullptr ? state_->has_failed()
                                    : detail::is_error(state_->async_state());
  }

  /// Fails it with aborted_error, which wakes blocked callers and frees its kernels, and tells the
  /// other ranks. Returns without waiting for that. Does nothing if it is empty, closed or has
  /// failed. A borrowed handle is not ours to abort: usage_error.
  void abort(call_site where = call_site::current()) const { abort(std::string_view{}, where); }

  /// The same, with a reason that every rank's error quotes, up to 1,000 bytes.
  template <class = void>  // So that `abort({file, line})` still takes a call_site.
  void abort(std::string_view reason, call_site where = call_site::current()) const {
    if (!state_ || detail::in_forked_child()) return;
    detail::owned(state_, "abort", where).owner->abort(*state_, reason, where);
  }

  /// How long outstanding work may make no progress.
  [[nodiscard]] std::chrono::milliseconds timeout(call_site where = call_site::current()) const {
    return detail::checked(state_, "timeout", where).timeout;
  }

  /// Changes that, for outstanding work too. Throws usage_error unless it is positive.
  void set_timeout(std::chrono::milliseconds timeout,
                   call_site where = call_site::current()) const {
    detail::check_timeout(timeout, {"set_timeout", where});
    detail::comm_state& comm = detail::checked(state_, "set_timeout", where);
    if (comm.closed()) comm.throw_if_unusable(comm.context("set_timeout", where));
    comm.timeout = timeout;
  }

  /// Changes how long a split or shrink may take. Throws usage_error on a borrowed handle.
  void set_connect_timeout(std::chrono::milliseconds timeout,
                           call_site where = call_site::current()) const {
    detail::check_timeout(timeout, {"set_connect_timeout", where});
    detail::comm_state& comm = detail::owned(state_, "set_connect_timeout", where);
    if (comm.closed()) comm.throw_if_unusable(comm.context("set_connect_timeout", where));
    comm.connect_timeout = timeout;
  }

  /// Its latest calls. Works after a failure and after close(). Throws usage_error on a borrowed
  /// handle, which records nothing.

  [[nodiscard]] call_history history(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::owned(state_, "history", where);
    return comm.owner->history(comm);
  }

  /// \name Suspending
  /// These need NCCL 2.29.7, and throw unsupported_error before it.
  ///@{

  /// A collective that waits for all work on this rank's GPU, and then has NCCL give back most of
  /// its memory there. Until resume(), a call, a graph launch or a split is a usage_error that
  /// fails nothing. It blocks under the timeout, and no thread may be capturing on that GPU.
  ///
  /// Throws the communicator's failure. Throws usage_error, with nothing changed, if it is
  /// suspended, borrowed, in a group or capture, or shares its resources with a parent or child.
  void suspend(call_site where = call_site::current()) const;

  /// A collective that undoes suspend(), and blocks and throws in the same way. Graphs, buckets
  /// and registrations work again. If a rank's GPU lacks the memory, the communicator fails.
  void resume(call_site where = call_site::current()) const;

  /// Whether it is between suspend() and resume(). Never throws.
  [[nodiscard]] bool suspended() const noexcept { return state_ && state_->suspended(); }

  /// How much GPU memory NCCL holds for this rank. This is no collective. Throws its failure.
  [[nodiscard]] memory_usage memory_use(call_site where = call_site::current()) const;

  ///@}
  /// \name Collectives that reduce
  ///@{

  /// Gives every rank the reduction of all ranks' `in`. Both have one size.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void all_reduce(In&& in, Out&& out, const Op& op, const detail::optional_stream& stream = {},
                  call_site where = call_site::current()) const;

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void all_reduce(Data&& data, const Op& op, const detail::optional_stream& stream = {},
                  call_site where = call_site::current()) const;

  /// The same for every tensor of a bucket. `op` must suit them all, and a premul_sum needs them
  /// all to have its type. It cannot be inside the program's own ncclGroupStart.
  template <class Api>
  void all_reduce(const basic_bucket<Api>& tensors, const reduction& op,
                  const detail::optional_stream& stream = {},
                  call_site where = call_site::current()) const;

  /// Gives `root` the reduction of all ranks' `in`. Other ranks' `out` is left alone.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce(In&& in, Out&& out, const Op& op, int root,
              const detail::optional_stream& stream = {},
              call_site where = call_site::current()) const;

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void reduce(Data&& data, const Op& op, int root, const detail::optional_stream& stream = {},
              call_site where = call_site::current()) const;

  /// Reduces all ranks' `in`, and gives rank r part r of the result. `in` is size() times as large
  /// as `out`. In place, `out` is this rank's part of `in`.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce_scatter(In&& in, Out&& out, const Op& op, const detail::optional_stream& stream = {},
                      call_site where = call_site::current()) const;

  /// Returns the reduction of all ranks' `value`. It waits for the stream, so it cannot be in a
  /// group or capture, and each rank of a team needs a thread: see basic_team::run.
  template <class T, class Op, detail::if_reduction<Op> = 0>
  [[nodiscard]] T all_reduce_value(T value, const Op& op,
                                   const detail::optional_stream& stream = {},
                                   call_site where = call_site::current()) const;

  /// Holds back later work on each rank's stream until every rank's stream has come this far. The
  /// host goes on: it waits with wait().
  void barrier(const detail::optional_stream& stream = {},
               call_site where = call_site::current()) const;

  ///@}
  /// \name Collectives that move elements
  /// The elements may be of any trivially copyable type.
  ///@{

  /// Copies the root's `in` to every rank's `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void broadcast(In&& in, Out&& out, int root, const detail::optional_stream& stream = {},
                 call_site where = call_site::current()) const;

  /// The same, in place.
  template <class Data, detail::if_buffer<Data> = 0>
  void broadcast(Data&& data, int root, const detail::optional_stream& stream = {},
                 call_site where = call_site::current()) const;

  /// The same for every tensor of a bucket. It cannot be inside the program's own ncclGroupStart.
  template <class Api>
  void broadcast(const basic_bucket<Api>& tensors, int root,
                 const detail::optional_stream& stream = {},
                 call_site where = call_site::current()) const;

  /// Copies rank r's `in` to part r of every rank's `out`, which is size() times as large. In
  /// place, `in` is this rank's part of `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather(In&& in, Out&& out, const detail::optional_stream& stream = {},
                  call_site where = call_site::current()) const;

  /// Copies part j of rank i's `in` to part i of rank j's `out`. NCCL has no in-place form.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all(In&& in, Out&& out, const detail::optional_stream& stream = {},
                  call_site where = call_site::current()) const;

  /// Copies rank r's `in` to part r of the root's `out`. In place, the root's `in` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather(In&& in, Out&& out, int root, const detail::optional_stream& stream = {},
              call_site where = call_site::current()) const;

  /// Copies part r of the root's `in` to rank r's `out`. In place, the root's `out` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter(In&& in, Out&& out, int root, const detail::optional_stream& stream = {},
               call_site where = call_site::current()) const;

  ///@}
  /// \name Uneven collectives
  /// The ranks' shares differ in size, and may be empty. Rank r's has `counts[r]` elements, and a
  /// buffer that holds all shares has them in rank order, without gaps. With `shares` in place of
  /// the counts, that buffer may be larger, and hold them anywhere. Otherwise each behaves as the
  /// even form does.
  ///@{

  /// all_gather. Every rank passes the same counts.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather_v(In&& in, Out&& out, count_list counts,
                    const detail::optional_stream& stream = {},
                    call_site where = call_site::current()) const;

  /// reduce_scatter. Every rank passes the same counts.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce_scatter_v(In&& in, Out&& out, count_list counts, const Op& op,
                        const detail::optional_stream& stream = {},
                        call_site where = call_site::current()) const;

  /// gather. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather_v(In&& in, Out&& out, count_list counts, int root,
                const detail::optional_stream& stream = {},
                call_site where = call_site::current()) const;

  /// scatter. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter_v(In&& in, Out&& out, count_list counts, int root,
                 const detail::optional_stream& stream = {},
                 call_site where = call_site::current()) const;

  /// all_to_all. Rank i's `send_counts[j]` must be rank j's `recv_counts[i]`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all_v(In&& in, count_list send_counts, Out&& out, count_list recv_counts,
                    const detail::optional_stream& stream = {},
                    call_site where = call_site::current()) const;

  ///@}
  /// \name Collectives of host values
  /// A value is of a trivially copyable type, a std::vector of one, or a std::string, and its
  /// length may differ between ranks. Each call waits for its stream and for no other, so it cannot
  /// be in a group or capture, and each rank of a team needs a thread. Every rank gets
  /// call_mismatch_error if the types or roots differ, and size_error if a value has more than
  /// max_value_size bytes. They are defined in values.hpp.
  ///@{

  /// Returns the root's `value`. That of the other ranks gives only the type.
  template <class T>
  [[nodiscard]] T broadcast_value(const T& value, int root,
                                  const detail::optional_stream& stream = {},
                                  call_site where = call_site::current()) const;

  /// Returns every rank's `value`, in rank order.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather_value(const T& value,
                                                const detail::optional_stream& stream = {},
                                                call_site where = call_site::current()) const;

  /// Sends `values[r]` to rank r, and returns what each rank has sent to this one.
  template <class T>
  [[nodiscard]] std::vector<T> all_to_all_value(const std::vector<T>& values,
                                                const detail::optional_stream& stream = {},
                                                call_site where = call_site::current()) const;

  ///@}
  /// \name Transfers between two ranks
  /// The sends and receives of a pair match in order, and must have the same size. Each may wait
  /// for its partner, so transfers that must run at once go in one group.
  ///@{

  /// Sends `in` to `peer`.
  template <class In, detail::if_buffer<In> = 0>
  void send(In&& in, int peer, const detail::optional_stream& stream = {},
            call_site where = call_site::current()) const;

  /// Receives `out` from `peer`.
  template <class Out, detail::if_buffer<Out> = 0>
  void recv(Out&& out, int peer, const detail::optional_stream& stream = {},
            call_site where = call_site::current()) const;

  /// Sends `in` to rank `to` while it receives `out` from rank `from`. The two must not overlap.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void send_recv(In&& in, int to, Out&& out, int from, const detail::optional_stream& stream = {},
                 call_site where = call_site::current()) const;

  ///@}
  /// \name One-sided calls
  /// A rank writes into another's window, which takes no part in that. Each put or signal sends one
  /// signal, and each wait_signal takes one. Those of graphs are counted apart from the others.
  ///
  /// They need NCCL 2.29.7 and ranks that can map each other's memory, or else throw
  /// unsupported_error. Before the communicator's first window, and in a capture before NCCL
  /// 2.30.3, they throw usage_error. They are defined in one_sided.hpp.
  ///@{

  /// Copies `in` to `peer`'s part of `target`, from element `offset` on, and then signals `peer`.
  /// Throws size_error if it does not fit, and pointer_error unless `in` lies in a symmetric
  /// window: that is a `window`, an arena, or memory given to register_window().
  template <class In, class T, class Api, detail::if_buffer<In> = 0>
  void put(In&& in, int peer, const window<T, Api>& target, std::size_t offset,
           const detail::optional_stream& stream = {},
           call_site where = call_site::current()) const;

  /// Signals `peer` once the stream has come this far.
  void signal(int peer, const detail::optional_stream& stream = {},
              call_site where = call_site::current()) const;

  /// Holds back the stream, and the communicator's later calls, until the next signal from `peer`
  /// has come, and with it the data of its put. The host goes on: it waits with wait().
  ///
  /// If the signal does not come, the communicator times out with `peer` as the suspect. NCCL's
  /// abort cannot end this wait, so the stream then stays busy until the process ends.
  void wait_signal(int peer, const detail::optional_stream& stream = {},
                   call_site where = call_site::current()) const;

  ///@}
  /// \name Registration
  /// It lets NCCL use memory without staging copies, and works best with memory_kind::nccl. Both
  /// calls block under the deadline, and cannot be in a group.
  ///@{

  /// Local, but if one rank passes registered memory to a collective, all must. Throws a
  /// usage_error, nccl_error, and the communicator's failure.
  template <class Data, detail::if_buffer<Data> = 0>
  registration register_buffer(Data&& data, call_site where = call_site::current()) const;

  /// A collective: every rank registers its window at the same point. Throws as above,
  /// unsupported_error before NCCL 2.27, and pointer_error unless the memory is of
  /// memory_kind::nccl or CUDA's virtual memory, at a multiple of 4096 bytes. Logs a warning, once,
  /// if an abort could not free collectives on it.
  template <class Data, detail::if_buffer<Data> = 0>
  registration register_window(Data&& data, window_kind kind = window_kind::symmetric,
                               call_site where = call_site::current()) const;

  ///@}

 protected:
  /// \cond
  friend detail::access;

  communicator_base() noexcept = default;
  explicit communicator_base(detail::shared_state state) noexcept : state_(std::move(state)) {}
  communicator_base(const communicator_base&) = delete;
  communicator_base& operator=(const communicator_base&) = delete;
  ~communicator_base() = default;  // It is protected, so that an owner cannot be sliced.

  void wait_for(const detail::optional_stream& given,
                std::optional<std::chrono::milliseconds> limit, call_site where) const {
    detail::comm_state& comm = detail::checked(state_, "wait", where);
    const error_context context = comm.context("wait", where);
    if (limit) detail::check_timeout(*limit, context);
    const detail::stream_info& stream = given.on(comm, "wait", where);
    comm.ops.wait(comm, given ? &stream : nullptr, limit, context);
  }

  detail::shared_state state_;
  /// \endcond
};

NCCLPP_END_NAMESPACE
