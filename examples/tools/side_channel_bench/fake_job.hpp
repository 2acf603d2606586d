// A job without NCCL. Every rank has the real side channel, with its own thread, roster and Unix
// sockets, but all share this process and its cores.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <stdexcept>
#include <thread>
#include <vector>

#include "heap_account.hpp"

namespace bench {

namespace nc = ncclpp;
namespace detail = ncclpp::detail;
using namespace std::chrono_literals;
using detail::clock;
using seconds = std::chrono::duration<double>;

inline detail::noted_call call_of(nc::call_kind kind, std::uint64_t number, int peer = -1) {
  detail::noted_call call;
  call.kind = kind;
  call.number = number;
  call.count = 1024;
  call.peer = peer;
  call.where = nc::call_site::current();
  call.time = clock::now();
  return call;
}

// One rank of one communicator.
class fake_member final : public detail::channel_member {
 public:
  virtual ~fake_member() = default;

  void calls(const detail::noted_call& call, bool stuck = false) {
    calls(std::vector{call}, stuck);
  }

  // The first is a collective, and the others are its parts.
  void calls(const std::vector<detail::noted_call>& call, bool stuck = false) {
    channel->note(call.data(), call.size(), sizeof call[0]);
    const std::lock_guard lock{mutex_};
    status_.last = call[0];
    if (stuck) status_.waiting = call[0];
    status_.progress = detail::call_progress::reached;
    status_.host_blocked = stuck;
  }

  [[nodiscard]] detail::rank_status status() const override {
    const std::lock_guard lock{mutex_};
    return status_;
  }
  void fail(detail::fault why) noexcept override {
    const std::lock_guard lock{mutex_};
    if (failed()) return;
    cause = std::move(why);
    failed_at = clock::now();
    has_failed.open();
  }
  [[nodiscard]] bool failed() const noexcept override { return has_failed.is_open(); }

  std::shared_ptr<detail::peer_channel> channel;
  detail::fault cause;
  clock::time_point failed_at;
  detail::latch has_failed;

 private:
  mutable std::mutex mutex_;
  detail::rank_status status_{{}, {}, 30s, 30s};
};

struct fake_process {
  fake_member& world() { return *comms[0]; }
  fake_member& axis(std::size_t index) { return *comms[1 + index]; }

  void add(std::shared_ptr<detail::peer_channel> channel) {
    const auto& member = comms.emplace_back(std::make_shared<fake_member>());
    member->channel = std::move(channel);
    member->channel->attach(member);
  }

  heap_account* account = nullptr;
  std::shared_ptr<detail::socket_transport> transport;
  std::vector<std::shared_ptr<fake_member>> comms;  // The world, and then any axes.
};

// Three axes that are as equal as the size allows. The last varies fastest.
struct mesh_shape {
  explicit mesh_shape(int ranks) {
    for (int size = 1; size * size * size <= ranks; ++size) {
      if (ranks % size == 0) sizes[2] = size;
    }
    const int rest = ranks / sizes[2];
    for (int size = 1; size * size <= rest; ++size) {
      if (rest % size == 0) sizes[1] = size;
    }
    sizes[0] = rest / sizes[1];
  }

  [[nodiscard]] int stride(std::size_t axis) const {
    return axis == 2 ? 1 : axis == 1 ? sizes[2] : sizes[1] * sizes[2];
  }
  [[nodiscard]] int coordinate(int rank, std::size_t axis) const {
    return rank / stride(axis) % sizes.at(axis);
  }

  static constexpr std::array names{"dp", "pp", "tp"};
  std::array<int, 3> sizes{};
};

enum class layout : std::uint8_t { flat, mesh };

// Its ranks have passed a message round the ring, and made 100 collectives on each communicator.
class fake_job {
 public:
  static constexpr std::uint64_t next_call = 101;

  // All that the ranks in `accounts` allocate is charged to them, on their threads or on this one.
  explicit fake_job(int size, layout kind = layout::flat,
                    const std::map<int, heap_account*>& accounts = {})
      : processes_(static_cast<std::size_t>(size)) {
    std::vector<detail::listener> listeners;
    std::vector<detail::roster_entry> entries;
    for (int rank = 0; rank < size; ++rank) {
      entries.push_back({fmt::format("node{:04}", rank / 8), 1000 + rank,
                         fmt::format("0000:{:02x}:00.0", 16 * (rank % 8)),
                         listeners.emplace_back(detail::listener::local()).address()});
    }
    const detail::digest key = detail::random_digest();
    const auto start = [&](int rank) {
      fake_process& own = (*this)[rank];
      const charge_scope scope{own.account};
      own.transport = std::make_shared<detail::socket_transport>(
          detail::job_roster{rank,
                             {},
                             key,
                             detail::roster_table{entries},
                             std::move(listeners[static_cast<std::size_t>(rank)])});
      own.add(std::make_shared<detail::rank_channel>(own.transport, 0, rank, size, std::nullopt));
    };
    // These go first and one at a time, so that no other thread can take an account.
    for (const auto& [rank, account] : accounts) {
      account_for_next_thread = (*this)[rank].account = account;
      start(rank);
      while (account_for_next_thread != nullptr) std::this_thread::yield();
    }
    for (int rank = 0; rank < size; ++rank) {
      if (accounts.count(rank) == 0) start(rank);
    }
    // As in a real job, all ranks have connected before any makes a call or a child.
    for (int rank = 0; rank < size; ++rank) {
      while ((*this)[rank].transport->traffic() == 0) std::this_thread::sleep_for(1ms);
    }
    for (int rank = 0; rank < size; ++rank) {
      const charge_scope scope{(*this)[rank].account};
      if (kind == layout::mesh) add_axes(rank);
      warm_up(rank);
    }
    settle();
  }
  fake_job(const fake_job&) = delete;
  fake_job& operator=(const fake_job&) = delete;

  ~fake_job() {
    // The coordinator goes last, so that nobody has to take over.
    while (!processes_.empty()) processes_.pop_back();
  }

  [[nodiscard]] int size() const { return static_cast<int>(processes_.size()); }
  fake_process& operator[](int rank) { return processes_[static_cast<std::size_t>(rank)]; }

  // Waits until all calls so far have been reported and compared.
  void settle() const { std::this_thread::sleep_for(500ms + size() * 1ms); }

  // Closes a rank's sockets without a last report, as the end of its process does.
  void kill(int rank) { (*this)[rank].transport->stop(); }

  // Every share has 1,024 elements, except that `wrong_rank` expects one more from rank 0.
  void all_to_all_v(int rank, std::uint64_t number, int wrong_rank = -1) {
    std::vector calls{call_of(nc::call_kind::all_to_all_v, number)};
    for (int peer = 0; peer < size(); ++peer) {
      for (const nc::call_kind kind : {nc::call_kind::send, nc::call_kind::recv}) {
        detail::noted_call& part = calls.emplace_back(calls[0]);
        part.kind = kind;
        part.peer = peer;
        part.part = true;
        if (rank == wrong_rank && peer == 0 && kind == nc::call_kind::recv) ++part.count;
      }
    }
    const charge_scope scope{(*this)[rank].account};
    (*this)[rank].world().calls(calls);
  }

  [[nodiscard]] double traffic() const {
    std::uint64_t bytes = 0;
    for (const fake_process& each : processes_) bytes += each.transport->traffic();
    return static_cast<double>(bytes);
  }

  // From `start` until every communicator of every rank but the suspects has the right verdict.
  seconds time_to_verdict(clock::time_point start, detail::fault_kind kind,
                          const std::vector<int>& world_suspects) {
    clock::time_point last = start;
    for (int rank = 0; rank < size(); ++rank) {
      if (std::count(world_suspects.begin(), world_suspects.end(), rank) != 0) continue;
      for (const auto& each : (*this)[rank].comms) {
        if (!each->has_failed.wait_for(30s)) {
          throw std::runtime_error{fmt::format("rank {} got no verdict", rank)};
        }
        if (each->cause.kind != kind || each->cause.world_suspects != world_suspects) {
          throw std::runtime_error{fmt::format("rank {} got \"{}\"", rank, each->cause.message)};
        }
        last = std::max(last, each->failed_at);
      }
    }
    return last - start;
  }

 private:
  void add_axes(int rank) {
    const mesh_shape shape{size()};
    fake_process& own = (*this)[rank];
    for (std::size_t axis = 0; axis < 3; ++axis) {
      const int place = shape.coordinate(rank, axis);
      const auto first = static_cast<std::uint64_t>(rank - place * shape.stride(axis));
      own.add(own.world().channel->child(3 * first + axis, place, shape.sizes.at(axis), {},
                                         {mesh_shape::names.at(axis), false, /*mesh_axis=*/true}));
    }
  }

  void warm_up(int rank) {
    fake_process& own = (*this)[rank];
    own.world().calls(call_of(nc::call_kind::send, 1, (rank + 1) % size()));
    own.world().calls(call_of(nc::call_kind::recv, 2, (rank + size() - 1) % size()));
    for (const auto& each : own.comms) {
      for (std::uint64_t number = 1; number < next_call; ++number) {
        each->calls(call_of(nc::call_kind::all_reduce, number));
      }
    }
  }

  std::vector<fake_process> processes_;
};

}  // namespace bench
