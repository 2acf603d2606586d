// Measures the side channel alone, without NCCL or a GPU: how long the ranks of a job take to
// share a verdict, and what that costs in traffic, memory and processor time.
//
//   side_channel_bench [RANKS...]        the default is 64 256 1024
//
// Every rank is the real thing, with its own thread and Unix sockets, but all share this process
// and its cores. Exits with 1 if any rank gets a wrong verdict or none.

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <charconv>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

namespace {

namespace nc = ncclpp;
namespace detail = ncclpp::detail;
using namespace std::chrono_literals;
using detail::clock;
using seconds = std::chrono::duration<double>;

detail::noted_call call_of(nc::call_kind kind, std::uint64_t number, int peer = -1) {
  detail::noted_call call;
  call.kind = kind;
  call.number = number;
  call.count = 1024;
  call.peer = peer;
  call.where = nc::call_site::current();
  return call;
}

// A communicator without NCCL.
class fake_member final : public detail::channel_member {
 public:
  virtual ~fake_member() = default;

  void calls(const detail::noted_call& call, bool stuck = false) {
    channel->note(&call, 1, sizeof call);
    const std::lock_guard lock{mutex_};
    status_.last = call;
    if (stuck) status_.waiting = call;
  }

  [[nodiscard]] detail::rank_status status() const override {
    const std::lock_guard lock{mutex_};
    return status_;
  }
  void fail(detail::fault why) noexcept override {
    cause = std::move(why);
    failed_at = clock::now();
    has_failed.open();
  }
  [[nodiscard]] bool failed() const noexcept override { return has_failed.is_open(); }

  std::shared_ptr<detail::socket_transport> transport;
  std::shared_ptr<detail::peer_channel> channel;
  detail::fault cause;
  clock::time_point failed_at;
  detail::latch has_failed;

 private:
  mutable std::mutex mutex_;
  detail::rank_status status_;
};

// A job whose ranks have made 100 collectives and passed a message round the ring.
class running_job {
 public:
  static constexpr std::uint64_t next_call = 101;

  explicit running_job(int size) {
    const auto entries = std::make_shared<std::vector<detail::roster_entry>>();
    const detail::digest key = detail::random_digest();
    std::vector<detail::job_roster> rosters;
    for (int rank = 0; rank < size; ++rank) {
      rosters.push_back({rank, {}, key, entries, detail::listener::local()});
      entries->push_back({fmt::format("node{}", rank / 8), 1000 + rank, "0000:1c:00.0",
                          rosters.back().own_listener.address()});
    }
    for (detail::job_roster& roster : rosters) {
      const int rank = roster.rank;
      const auto& own = ranks_.emplace_back(std::make_shared<fake_member>());
      own->transport = std::make_shared<detail::socket_transport>(std::move(roster));
      own->channel =
          std::make_shared<detail::rank_channel>(own->transport, 0, rank, size, std::nullopt);
      own->channel->attach(own);
      own->calls(call_of(nc::call_kind::send, 1, (rank + 1) % size));
      own->calls(call_of(nc::call_kind::recv, 2, (rank + size - 1) % size));
      for (std::uint64_t number = 1; number < next_call; ++number) {
        own->calls(call_of(nc::call_kind::all_reduce, number));
      }
    }
    std::this_thread::sleep_for(500ms + size * 1ms);
  }

  ~running_job() {
    // The coordinator goes last, so that nobody has to take over.
    while (!ranks_.empty()) {
      ranks_.back()->channel.reset();
      ranks_.back()->transport.reset();
      ranks_.pop_back();
    }
  }

  fake_member& operator[](int rank) { return *ranks_[static_cast<std::size_t>(rank)]; }

  // Closes a rank's sockets without a last report, as the end of its process does.
  void kill(int rank) { (*this)[rank].transport->stop(); }

  [[nodiscard]] double traffic() const {
    std::uint64_t bytes = 0;
    for (const auto& each : ranks_) bytes += each->transport->traffic();
    return static_cast<double>(bytes);
  }

  // From `start` until the last rank other than `suspect` has the right verdict.
  seconds time_to_verdict(clock::time_point start, detail::fault_kind kind, int suspect) {
    clock::time_point last = start;
    for (int rank = 0; rank < static_cast<int>(ranks_.size()); ++rank) {
      const fake_member& each = (*this)[rank];
      if (rank == suspect) continue;
      if (!each.has_failed.wait_for(30s) || each.cause.kind != kind ||
          each.cause.suspects != std::vector{suspect}) {
        throw std::runtime_error{fmt::format("rank {} got \"{}\"", rank, each.cause.message)};
      }
      last = std::max(last, each.failed_at);
    }
    return last - start;
  }

 private:
  std::vector<std::shared_ptr<fake_member>> ranks_;
};

seconds crash(int size, int rank) {
  running_job job{size};
  const clock::time_point start = clock::now();
  job.kill(rank);
  return job.time_to_verdict(start, detail::fault_kind::peer_lost, rank);
}

seconds absence(int size) {
  running_job job{size};
  for (int rank = 0; rank < size - 1; ++rank) {
    job[rank].calls(call_of(nc::call_kind::all_reduce, running_job::next_call), /*stuck=*/true);
  }
  const clock::time_point start = clock::now();
  job[1].channel->explain({detail::fault_kind::timeout, "timed out"});
  return job.time_to_verdict(start, detail::fault_kind::timeout, size - 1);
}

seconds processor_time() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return std::chrono::seconds{used.tv_sec} + std::chrono::nanoseconds{used.tv_nsec};
}

double allocated_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

void measure(int size) {
  const seconds killed = crash(size, size / 2);
  const seconds coordinator_killed = crash(size, 0);
  const seconds absent = absence(size);

  const double heap_before = allocated_bytes();
  running_job job{size};
  const double heap = allocated_bytes() - heap_before;

  const auto idle = detail::side_intervals{size}.heartbeat * 2 + 1s;
  const double traffic_before = job.traffic();
  const seconds time_before = processor_time();
  std::this_thread::sleep_for(idle);
  const double idle_load = (processor_time() - time_before) / idle;
  const double idle_traffic = job.traffic();

  const clock::time_point start = clock::now();
  for (int rank = 0; rank < size; ++rank) {
    const auto kind = rank == size / 2 ? nc::call_kind::all_gather : nc::call_kind::all_reduce;
    job[rank].calls(call_of(kind, running_job::next_call), /*stuck=*/true);
  }
  const seconds mismatch = job.time_to_verdict(start, detail::fault_kind::mismatch, size / 2);
  std::this_thread::sleep_for(100ms);

  fmt::print("{:>6} {:>7.3f} {:>11.3f} {:>8.3f} {:>9.3f} | {:>10.0f} {:>9.0f} {:>9.0f} {:>9.3f}\n",
             size, killed.count(), coordinator_killed.count(), absent.count(), mismatch.count(),
             (job.traffic() - idle_traffic) / size,
             (idle_traffic - traffic_before) / size / seconds{idle}.count(), heap / size / 1024,
             100 * idle_load / size);
}

// The best of several runs, since other work only adds to it.
double nanoseconds_per_call(std::size_t batch) {
  running_job job{2};
  const std::vector calls(batch, call_of(nc::call_kind::all_reduce, 1));
  job[0].channel->note_native();  // The other rank makes none of these.
  constexpr std::size_t total = 1 << 20;
  seconds best = 1h;
  for (int run = 0; run < 9; ++run) {
    const clock::time_point start = clock::now();
    for (std::size_t done = 0; done < total; done += batch) {
      job[0].channel->note(calls.data(), batch, sizeof calls[0]);
    }
    best = std::min<seconds>(best, clock::now() - start);
  }
  return best.count() * 1e9 / total;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<int> sizes;
  for (const std::string_view word : std::vector<std::string_view>{argv + 1, argv + argc}) {
    const char* const end = word.data() + word.size();
    if (std::from_chars(word.data(), end, sizes.emplace_back()).ptr != end || sizes.back() < 3 ||
        sizes.back() > detail::max_ranks) {
      fmt::print(stderr, "usage: side_channel_bench [RANKS...], each from 3 to {}\n",
                 detail::max_ranks);
      return 2;
    }
  }
  if (sizes.empty()) sizes = {64, 256, 1024};

  fmt::print("Recording a call: {:.1f} ns alone, {:.1f} ns in a group of 64\n\n",
             nanoseconds_per_call(1), nanoseconds_per_call(64));
  fmt::print("{:>6} {:<38} | {}\n", "", "seconds until every rank knows", "for each rank");
  fmt::print("{:>6} {:>7} {:>11} {:>8} {:>9} | {:>10} {:>9} {:>9} {:>9}\n", "ranks", "killed",
             "rank 0 dead", "absent", "mismatch", "B/verdict", "idle B/s", "heap KiB", "idle %CPU");
  for (const int size : sizes) measure(size);
} catch (const std::exception& failure) {
  fmt::print(stderr, "side_channel_bench: {}\n", failure.what());
  return 1;
}
