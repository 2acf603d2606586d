#pragma once

/// \file
/// Puts the launch of a graph under the deadline of a communicator that it captured.
///
/// A graph can span GPUs, but an event is recorded on its own. So a communicator that is
/// *elsewhere*, on another GPU than the launching stream, marks a stand-in that follows that
/// stream.

#include <ncclpp/watch/watched_call.hpp>

#include <exception>
#include <functional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void refuse_capture(const cuda_table& cuda, const stream_info& on, error_context context) {
  context.device = on.device;
  if (!is_capturing(cuda, on.handle, context)) return;
  refuse(context, "a graph cannot be launched on a stream that is being captured");
}

/// All that can refuse the launch. Sets the stream of `call` to the one that gets the mark.
inline void prepare_replay(monitor& m, pending_call& call, const stream_info& on,
                           const error_context& context) {
  const bool elsewhere = on.device != m.link.device;
  if (elsewhere) {
    // A fault that shows here is the other GPU's.
    refuse_capture(m.link.api, on, context);
    if (const auto found = failures().find(on.id); stops_other_calls(found)) found->raise();
  }
  fail_on_device_fault(m, context, [&] {
    if (!elsewhere) refuse_capture(m.link.api, on, context);
    const device_scope scope{m.link.api, m.link.device, context};
    call.stream = elsewhere ? m.link.replay_stream(context) : on;
    m.call_streams.clear();
    add_stream(m, call.stream, context);
    admit(m, {&call, 1}, context);
  });
}

/// What spoils the stand-in must spoil the stream that really carries the work. And the other way
/// round, although the stand-in follows it only once the graph is launched.
inline void share_failures(monitor& m, const stream_info& on, const stream_info& stand_in) {
  failures().note_dependency(on.id, stand_in.id, clock::now());
  m.calls.set_issuing(on, true);
  if (const auto found = failures().find(on.id); stops_other_calls(found)) m.inherit(found->cause);
}

inline void monitor::replay(const stream_ref& stream, call_site where,
                            const std::function<void()>& launch) {
  const error_context context = link.context("graph::launch", where);
  enter(*this, context);
  const entered inside{*this};
  stream_info on = access::state(stream);
  const bool elsewhere = on.device != link.device;
  if (elsewhere) on.id = on.identify();
  pending_call call = call_without_data(call_kind::graph_launch, where);
  prepare_replay(*this, call, on, context);

  std::exception_ptr refusal;
  try {
    begin(*this, {&call, 1}, /*captured=*/false);
    if (elsewhere) share_failures(*this, on, call.stream);
    tell_peers(*this, {&call, 1});
    try {
      if (!failed()) launch();
    } catch (const cuda_error&) {
      throw;
    } catch (...) {
      // Another communicator in the graph refused, which leaves this one as it was.
      refusal = std::current_exception();
    }
    // Even after a refusal, which may have come once the graph was launched.
    if (elsewhere) {
      access::construct<stream_ref>(call.stream).wait_for(stream, where);
      calls.set_issuing(on, false);
    }
    const device_scope scope{link.api, link.device, context};
    finish(*this, link.runtime_calls(), context);
  } catch (const std::exception& caught) {
    fail(fault_of(caught, context));
  }
  if (refusal) std::rethrow_exception(refusal);
  throw_if_failed();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
