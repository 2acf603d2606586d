#pragma once

#include <ncclpp/detail/base/group_depth.hpp>
#include <ncclpp/detail/call/pending_call.hpp>
#include <ncclpp/detail/cuda/graph_state.hpp>
#include <ncclpp/detail/runtime/memory_uses.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The memory that the calls and copies of a graph use. Within the graph, a copy goes behind the
/// calls that it conflicts with. A launch goes behind the unfinished calls that its copies do.
class captured_work {
 public:
  explicit captured_work(const cuda_table& cuda) noexcept : cuda_(cuda) {}
  captured_work(const captured_work&) = delete;
  captured_work& operator=(const captured_work&) = delete;
  ~captured_work() { end_capture(); }

  /// Only while `graph` is being captured.
  static captured_work& of(graph_state& graph) {
    if (!graph.work) graph.work.reset(new captured_work{graph.cuda()});
    return *graph.work;
  }

  /// The calls of `comm` have just been captured. Its GPU is current.
  NCCLPP_COLD void add_calls(const comm_state& comm, call_range calls,
                             const error_context& context) {
    for (const pending_call& call : calls) {
      if (call.part && call.memory.read == byte_range{} && call.memory.written == byte_range{})
        continue;
      calls_.push_back(
          {&comm, call.memory, call.stream_handle, nullptr, call.where, group_depth() != 0});
      cudaEvent_t& event = calls_.back().behind;
      NCCLPP_CALL(cuda_, context, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
      NCCLPP_CALL(cuda_, context, cudaEventRecord, event, call.stream_handle);
    }
  }

  void add_copy(const memory_access& access) { copies_.add(access); }

  NCCLPP_COLD void order_behind_calls(const stream_info& stream, bool captured,
                                      const memory_access& access,
                                      const error_context& context) const {
    for (const entry& call : calls_) {
      if (call.stream == stream.handle || !call.memory.conflicts(access)) continue;
      if (!captured) {
        refuse(context, "this would run at once, because its stream is not being captured, and so ",
               "before the captured call at ", call.where, ", which uses the same memory");
      }
      order_behind(call, stream.handle, context);
    }
  }

  /// What call_order.hpp does outside a graph. Two kernels that ran at once would share barriers.
  NCCLPP_COLD void order_behind_last_call(const comm_state& comm, cudaStream_t stream,
                                          const error_context& context) const {
    const entry* last = nullptr;
    for (const entry& call : calls_) last = call.comm == &comm ? &call : last;
    if (last != nullptr && last->stream != stream) order_behind(*last, stream, context);
  }

  void end_capture() noexcept {
    for (const entry& call : calls_) {
      if (call.behind != nullptr) NCCLPP_TRY(cuda_, cuda_.cudaEventDestroy(call.behind));
    }
    calls_.clear();
  }

  [[nodiscard]] const memory_set& copies() const noexcept { return copies_; }

 private:
  struct entry {
    const comm_state* comm = nullptr;
    memory_access memory;
    cudaStream_t stream = nullptr;
    cudaEvent_t behind = nullptr;  // The program may destroy a stream before the capture ends.
    call_site where = {};
    bool deferred = false;  // It is in a raw group, so the event went in front of it.
  };

  void order_behind(const entry& call, cudaStream_t stream, const error_context& context) const {
    if (call.deferred) NCCLPP_CALL(cuda_, context, cudaEventRecord, call.behind, call.stream);
    NCCLPP_CALL(cuda_, context, cudaStreamWaitEvent, stream, call.behind, 0U);
  }

  const cuda_table& cuda_;
  lean_vector<entry> calls_;
  memory_set copies_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
