#include "profile.hpp"

#include <array>
#include <chrono>
#include <vector>

namespace bench {
namespace {

using stopwatch = std::chrono::steady_clock;

/// Reads the clock on either side of NCCL's own work.
struct stamping_api : tapped_api {
  // NOLINTNEXTLINE(readability-identifier-naming): hides NCCL's function.
  static ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count,
                                    ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                    cudaStream_t stream) {
    entered = stopwatch::now();
    const ncclResult_t result = tapped_api::ncclAllReduce(in, out, count, type, op, comm, stream);
    returned = stopwatch::now();
    return result;
  }

  static inline stopwatch::time_point entered;
  static inline stopwatch::time_point returned;
};

/// The microseconds of one call that were spent outside NCCL.
struct outside {
  double before = 0;
  double after = 0;
};

using stamped_batch = std::array<outside, warming_calls + batch_calls>;

template <class Call>
stamped_batch stamp_each(const Call& call) {
  using microseconds = std::chrono::duration<double, std::micro>;
  stamped_batch batch;
  for (outside& spent : batch) {
    const stopwatch::time_point start = stopwatch::now();
    call();
    const stopwatch::time_point end = stopwatch::now();
    spent = {microseconds{stamping_api::entered - start}.count(),
             microseconds{end - stamping_api::returned}.count()};
  }
  return batch;
}

template <double outside::*Part>
double warm_mean(const stamped_batch& batch) {
  double total = 0;
  for (std::size_t i = warming_calls; i < batch.size(); ++i) total += batch[i].*Part;
  return total / batch_calls;
}

double cold_total(const stamped_batch& batch) { return batch.front().before + batch.front().after; }

}  // namespace

void profile_all_reduce(const world& ranks, double effort, scorecard& card) {
  auto comm = nc::connect<stamping_api>(ranks.job());
  ncclComm_t handle = tapped_api::latest_handle(comm.rank());
  const nc::basic_communicator_ref<stamping_api> borrowed{handle};
  const nc::stream_ref stream = comm.stream();
  nc::device_buffer<float> data{comm.device(), std::vector<float>(small_count)};
  const nc::device_span<float> span{data.data(), data.size()};
  const nc::event mark{comm.device()};
  const auto& driver = direct_calls();

  const auto raw = [&] {
    check(stamping_api::ncclAllReduce(data.data(), data.data(), small_count, ncclFloat, ncclSum,
                                      handle, stream.native()));
  };
  const auto marked = [&] {
    raw();
    check(driver.record_event(mark.native(), stream.native()));
  };
  const nc::event start{comm.device()};
  const auto marked_twice = [&] {
    check(driver.record_event(start.native(), stream.native()));
    marked();
  };
  const auto checked = [&] { borrowed.all_reduce(span, nc::sum, stream); };
  const auto ours = [&] { comm.all_reduce(data, nc::sum); };

  const auto side = [&](const char* name, auto call, double (*summary)(const stamped_batch&)) {
    return contender{name, [&comm, call, summary] {
                       const stamped_batch batch = stamp_each(call);
                       check(cudaDeviceSynchronize());
                       comm.wait();
                       return summary(batch);
                     }};
  };
  const auto add = [&](const char* id, const char* title, const char* subject, const timings& of) {
    card.add({fmt::format("profile.{}", id),
              fmt::format("Profile, {}", title),
              {},
              {},
              subject,
              raw_side,
              unit::ns},
             of);
  };

  constexpr auto before = warm_mean<&outside::before>;
  timings taken = race(
      ranks, 0.5 * effort,
      {side(raw_side, raw, before), side(our_side, ours, before), side("ref", checked, before)});
  add("before", "before NCCL", our_side, taken);
  add("before_ref", "before NCCL, the checks alone", "ref", taken);

  constexpr auto after = warm_mean<&outside::after>;
  taken =
      race(ranks, 0.5 * effort,
           {side(raw_side, raw, after), side(our_side, ours, after), side("event", marked, after)});
  add("after", "after NCCL", our_side, taken);
  add("after_event", "after NCCL, the event alone", "event", taken);

  taken = race(ranks, 0.4 * effort,
               {side(raw_side, raw, cold_total), side(our_side, ours, cold_total),
                side("event", marked, cold_total), side("events", marked_twice, cold_total)});
  add("cold", "before and after NCCL, the first call of a batch", our_side, taken);
  add("cold_event", "before and after NCCL, the first call's last event alone", "event", taken);
  add("cold_events", "before and after NCCL, the first call's two events alone", "events", taken);
  comm.close();
}

}  // namespace bench
