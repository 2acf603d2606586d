#include "overhead.hpp"

#include "buckets.hpp"
#include "profile.hpp"
#include "pytorch.hpp"
#include "scorecard.hpp"

#include <unistd.h>

#include <filesystem>
#include <memory>

namespace bench {
namespace {

std::string size_name(std::size_t bytes) {
  if (bytes >= 1U << 30) return fmt::format("{} GiB", bytes >> 30);
  if (bytes >= 1U << 20) return fmt::format("{} MiB", bytes >> 20);
  return fmt::format("{} KiB", bytes >> 10);
}

class overhead {
 public:
  overhead(const world& ranks, const arguments& chosen)
      : world_(ranks),
        chosen_(chosen),
        card_(ranks),
        comm_(*ranks.local().front().comm),
        handle_(ranks.local().front().handle),
        stream_(ranks.local().front().stream),
        alone_(ranks.size() == 1),
        call_id_(alone_ ? "send_recv" : "all_reduce"),
        call_title_(alone_ ? "one-rank grouped send and receive"
                           : fmt::format("1 KiB all-reduce, {} ranks{}", ranks.size(),
                                         ranks.on_threads() ? " as threads" : "")),
        in_(comm_.device(), std::vector<float>(small_count)),
        out_(comm_.device(), std::vector<float>(small_count)) {}

  json run() {
    if (wanted("host")) host_time();
    if (wanted("profile") && !alone_) profile_all_reduce(world_, chosen_.effort, card_);
    if (wanted("group") && alone_) large_groups();
    if (wanted("completion") && alone_) completion();
    if (wanted("rivals")) rivals();
    // Once a communicator has been captured, NCCL launches all its calls in a slower way.
    if (wanted("graph") && alone_) graph_replay();
    if (wanted("lifetime") && !alone_) lifetime();
    if (chosen_.only == "buckets" && !alone_) buckets();
    if (card_.rows().empty()) {
      throw bad_usage{
          fmt::format("--only {} has no rows for this number of ranks and -e", chosen_.only)};
    }
    return card_.rows();
  }

 private:
  [[nodiscard]] bool wanted(std::string_view experiment) const {
    if (world_.on_threads() && experiment != "host") return false;
    return chosen_.only.empty() || chosen_.only == experiment;
  }

  [[nodiscard]] timings race(double seconds, std::vector<contender> contenders) const {
    return bench::race(world_, seconds * chosen_.effort, std::move(contenders));
  }

  /// The host time of one `call`, in a batch that starts on an empty queue.
  template <class Call>
  [[nodiscard]] contender enqueueing(const char* name, Call call, std::size_t calls = batch_calls,
                                     double parts = 1) const {
    return {name, [this, call, calls, parts] {
              for (std::size_t i = 0; i < calls * warming_calls / batch_calls; ++i) call();
              const double time = time_us([&] {
                for (std::size_t i = 0; i < calls; ++i) call();
              });
              world_.drain(stream_);
              comm_.wait();
              return time / static_cast<double>(calls) / parts;
            }};
  }

  /// The time of one `trip`, which waits for its own work.
  template <class Trip>
  [[nodiscard]] contender completing(const char* name, Trip trip, std::size_t trips) const {
    return enqueueing(name, trip, trips);
  }

  void raw_transfers(ncclComm_t handle, const float* in, float* out, std::size_t count) const {
    check(ncclSend(in, count, ncclFloat, 0, handle, stream_));
    check(ncclRecv(out, count, ncclFloat, 0, handle, stream_));
  }

  [[gnu::always_inline]] void raw_send_recv(ncclComm_t handle, const float* in, float* out,
                                            std::size_t count) const {
    check(ncclGroupStart());
    raw_transfers(handle, in, out, count);
    settle(ncclGroupEnd(), handle);
  }

  /// The small call of this run. With one rank an all-reduce is only a copy, whereas a send to
  /// itself takes NCCL's real launch path. This and our_call are inlined, because a frame of the
  /// benchmark's own around NCCL's launch would count against one contender.
  [[gnu::always_inline]] void raw_call(ncclComm_t handle) {
    if (alone_) return raw_send_recv(handle, in_.data(), out_.data(), small_count);
    settle(ncclAllReduce(in_.data(), in_.data(), small_count, ncclFloat, ncclSum, handle, stream_),
           handle);
  }

  template <class Comm, class Buffer, class... Stream>
  [[gnu::always_inline]] void our_call(const Comm& comm, Buffer& in, Buffer& out,
                                       const Stream&... stream) const {
    if (!alone_) return comm.all_reduce(in, nc::sum, stream...);
    nc::group([&] {
      comm.send(in, 0, stream...);
      comm.recv(out, 0, stream...);
    });
  }

  void host_time() {
    const nc::communicator_ref borrowed{handle_};
    const nc::device_span<float> in{in_.data(), small_count};
    const nc::device_span<float> out{out_.data(), small_count};
    const nc::stream_ref stream{stream_};
    const nc::event mark{comm_.device()};
    const auto& driver = direct_calls();
    const auto marked_raw_call = [&] {
      cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
      check(driver.is_capturing(stream_, &status));
      (void)std::chrono::steady_clock::now();
      raw_call(handle_);
      check(driver.record_event(mark.native(), stream_));
    };
    const timings taken = race(alone_ || world_.on_threads() ? 1 : 9,
                               {enqueueing(raw_side, [&] { raw_call(handle_); }),
                                enqueueing(our_side, [&] { our_call(comm_, in_, out_); }),
                                enqueueing("ref", [&] { our_call(borrowed, in, out, stream); }),
                                enqueueing("floor", marked_raw_call)});
    card_.add({call_id_ + ".host", "Host time, " + call_title_, 1.06, alone_ ? 1.03 : 1.02}, taken);
    card_.add({call_id_ + ".host_ref", "Host time, " + call_title_ + ", raw-handle reference", 1.04,
               1.01, "ref"},
              taken);
    card_.add(
        {call_id_ + ".host_floor",
         "Host time, " + call_title_ + ", raw with a clock read, a capture query and an event",
         {},
         {},
         "floor"},
        taken);
  }

  void large_groups() {
    constexpr int calls = 256;
    const auto measure = [&](const char* id, const char* title, int steps, auto raw, auto ours) {
      const auto raw_group = [&] {
        check(ncclGroupStart());
        for (int i = 0; i < steps; ++i) raw();
        settle(ncclGroupEnd(), handle_);
      };
      const auto our_group = [&] {
        nc::group([&] {
          for (int i = 0; i < steps; ++i) ours();
        });
      };
      card_.add({id, title, 100, 30, our_side, raw_side, unit::ns},
                race(0.15, {enqueueing(raw_side, raw_group, 2, calls),
                            enqueueing(our_side, our_group, 2, calls)}));
    };
    measure(
        "group.send_recv", "Extra host time per call, group of 256 sends and receives", calls / 2,
        [&] { raw_transfers(handle_, in_.data(), out_.data(), small_count); },
        [&] {
          comm_.send(in_, 0);
          comm_.recv(out_, 0);
        });
    measure(
        "group.all_reduce", "Extra host time per call, group of 256 all-reduces", calls,
        [&] {
          check(ncclAllReduce(in_.data(), in_.data(), small_count, ncclFloat, ncclSum, handle_,
                              stream_));
        },
        [&] { comm_.all_reduce(in_, nc::sum); });
  }

  void completion() {
    for (const int shift : {10, 15, 20, 25, 28, 30}) {
      const std::size_t bytes = std::size_t{1} << shift;
      if (bytes > chosen_.max_bytes) break;
      nc::device_buffer<float> in{comm_.device(), bytes / sizeof(float)};
      nc::device_buffer<float> out{comm_.device(), in.size()};
      const auto raw = [&] {
        raw_send_recv(handle_, in.data(), out.data(), in.size());
        check(cudaStreamSynchronize(stream_));
      };
      const auto ours = [&] {
        our_call(comm_, in, out);
        comm_.wait();
      };
      const std::size_t trips = shift <= 20 ? batch_calls : 1;
      const timings taken = race(shift <= 20 ? 0.12 : 0.25, {completing(raw_side, raw, trips),
                                                             completing(our_side, ours, trips)});
      card_.add({fmt::format("completion.{}", bytes),
                 "Time to completion, one-rank send and receive, " + size_name(bytes),
                 shift >= 28 ? 1.02 : 1.10, 1.02},
                taken);
      if (shift == 10) waiting(raw, ours);
    }
  }

  /// The same call, waited for in either way.
  template <class Raw, class Ours>
  void waiting(Raw raw, Ours ours) {
    const auto synchronized = [&] {
      our_call(comm_, in_, out_);
      check(cudaStreamSynchronize(stream_));
    };
    card_.add(
        {"wait",
         "What wait() adds to cudaStreamSynchronize, 1 KiB round trip",
         5,
         {},
         our_side,
         "synchronized",
         unit::us},
        race(0.15, {completing(raw_side, raw, batch_calls), completing(our_side, ours, batch_calls),
                    completing("synchronized", synchronized, batch_calls)}));
  }

  void graph_replay() {
    constexpr int calls = 100;
    const raw_graph theirs{stream_, [&] {
                             for (int i = 0; i < calls; ++i) raw_call(handle_);
                           }};
    const nc::graph ours = nc::capture(comm_.stream(), [&] {
      for (int i = 0; i < calls; ++i) our_call(comm_, in_, out_);
    });
    const auto raw_replay = [&] {
      theirs.launch(stream_);
      check(cudaStreamSynchronize(stream_));
    };
    const auto our_replay = [&] {
      ours.launch(comm_.stream());
      comm_.wait();
    };
    card_.add(
        {"graph", "Time to completion, graph of 100 one-rank sends and receives", 1.02, 1.00},
        race(0.3, {completing(raw_side, raw_replay, 2), completing(our_side, our_replay, 2)}));
  }

  [[nodiscard]] ncclUniqueId id_from_first_rank(const ncclUniqueId& own) const {
    return world_.from_each_process(own).front();
  }

  [[nodiscard]] ncclUniqueId fresh_id() const {
    ncclUniqueId id{};
    if (comm_.rank() == 0) check(ncclGetUniqueId(&id));
    return id;
  }

  /// The other ways to get a deadline: NCCL's non-blocking mode, and PyTorch's process group.
  void rivals() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t nonblocking = nullptr;
    check_begun(ncclCommInitRankConfig(&nonblocking, comm_.size(), id_from_first_rank(fresh_id()),
                                       comm_.rank(), &config));
    settle(ncclInProgress, nonblocking);

    std::vector<contender> contenders{enqueueing(raw_side, [&] { raw_call(handle_); }),
                                      enqueueing(our_side, [&] { our_call(comm_, in_, out_); }),
                                      enqueueing("nonblocking", [&] { raw_call(nonblocking); })};
    const std::unique_ptr<process_group> torch = open_process_group();
    if (torch && alone_) contenders.push_back(enqueueing("torch", [&] { torch->send_recv(); }));
    if (torch && !alone_) {
      contenders.push_back(enqueueing("torch", [&] { torch->all_reduce(true); }));
      contenders.push_back(enqueueing("torch_sync", [&] { torch->all_reduce(false); }));
    }
    const timings taken = race(alone_ ? 0.2 : 1, contenders);
    settle(ncclCommFinalize(nonblocking), nonblocking);
    check_begun(ncclCommDestroy(nonblocking));

    const auto against = [&](const char* rival, const std::string& name, double must) {
      if (taken.count(rival) == 0) return;
      card_.add({fmt::format("{}.vs_{}", call_id_, rival),
                 fmt::format("Host time, {}, against {}", call_title_, name),
                 must,
                 {},
                 our_side,
                 rival},
                taken);
    };
    against("nonblocking", "non-blocking NCCL", 0.25);
    if (!torch) return world_.say("# PyTorch was not measured: that takes ncclpp-bench-torch");
    against("torch", "PyTorch " + torch->version(), 0.6);
    against("torch_sync", "PyTorch " + torch->version() + " with async_op=False", 0.6);
  }

  void buckets() {
    measure_buckets(world_, chosen_, card_);
    const std::unique_ptr<process_group> torch = open_process_group();
    if (!torch) return world_.say("# PyTorch was not measured: that takes ncclpp-bench-torch");
    measure_buckets(world_, chosen_, card_, *torch);
  }

  [[nodiscard]] std::unique_ptr<process_group> open_process_group() const {
    if (make_process_group == nullptr) return nullptr;
    const auto now = std::chrono::system_clock::now().time_since_epoch().count();
    const std::string name = fmt::format("ncclpp-bench-{}", world_.from_each_process(now).front());
    return make_process_group({comm_.rank(), comm_.size(), comm_.device().index(), small_count,
                               std::filesystem::temp_directory_path() / name});
  }

  /// The raw side gets its id across for nothing, whereas `connect` pays for its rendezvous.
  void lifetime() {
    const auto raw = [&] {
      ncclUniqueId id{};
      const double making_id = time_us([&] { id = fresh_id(); });
      id = id_from_first_rank(id);
      world_.barrier();
      return making_id + time_us([&] {
               ncclComm_t made = nullptr;
               check(ncclCommInitRank(&made, comm_.size(), id, comm_.rank()));
               check(ncclCommDestroy(made));
             });
    };
    const auto ours = [&] {
      world_.barrier();
      return time_us([&] { nc::connect(world_.job()).close(); });
    };
    // A turn takes most of a second, and the communicators made so far were the warm-up.
    card_.add(
        {"lifetime", fmt::format("Creating and closing a communicator, {} ranks", comm_.size()),
         1.10, 1.02},
        interleave(
            {{raw_side, raw}, {our_side, ours}, {control_side, raw}},
            [&](std::size_t rounds) { return static_cast<double>(rounds) < 2 * chosen_.effort; }));
  }

  const world& world_;
  const arguments& chosen_;
  scorecard card_;
  const communicator& comm_;
  ncclComm_t handle_;
  cudaStream_t stream_;
  bool alone_;
  std::string call_id_;
  std::string call_title_;
  nc::device_buffer<float> in_;
  nc::device_buffer<float> out_;
};

}  // namespace

json measure_overhead(const world& ranks, const arguments& chosen) {
  return overhead{ranks, chosen}.run();
}

}  // namespace bench
