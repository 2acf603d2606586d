// Making, sharing, failing and ending communicators, and their options and history.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "cases.hpp"

namespace {

static_assert(move_only<nc::communicator> && move_only<nc::team>);
static_assert(std::is_nothrow_default_constructible_v<nc::communicator>);
static_assert(only_explicitly<bool, nc::communicator> &&
              only_explicitly<bool, nc::communicator_ref>);
static_assert(std::is_nothrow_copy_constructible_v<nc::communicator_ref>);
static_assert(std::is_nothrow_copy_assignable_v<nc::communicator_ref>);
static_assert(std::is_nothrow_move_constructible_v<nc::communicator_ref>);
static_assert(only_explicitly<nc::communicator_ref, ncclComm_t>);
static_assert(!std::is_constructible_v<nc::communicator_ref, nc::communicator>);
static_assert(only_explicitly<nc::team, nc::options> && only_explicitly<nc::team, nc::device_list>);
static_assert(std::is_same_v<nc::team::value_type, nc::communicator>);
static_assert(copyable<nc::options> && copyable<nc::job> && copyable<nc::call_history>);
static_assert(std::is_trivially_copyable_v<nc::call_record>);
static_assert(only_explicitly<bool, nc::result<nc::team>>);
static_assert(nc::call_history::format_version >= 1);
static_assert(nc::placement{}.rank == 0 && nc::placement{}.size == 1);
static_assert(nc::placement{1, 4, 2, 3}.local_rank == 2 &&
              nc::placement{1, 4, 2, 3}.local_size == 3);

#define NAMED(type, name) same(name_of(nc::type::name), #name)
static_assert(NAMED(call_kind, all_reduce) && NAMED(call_kind, reduce) &&
              NAMED(call_kind, broadcast) && NAMED(call_kind, all_gather) &&
              NAMED(call_kind, reduce_scatter) && NAMED(call_kind, all_to_all) &&
              NAMED(call_kind, gather) && NAMED(call_kind, scatter) && NAMED(call_kind, barrier) &&
              NAMED(call_kind, all_gather_v) && NAMED(call_kind, all_to_all_v) &&
              NAMED(call_kind, gather_v) && NAMED(call_kind, scatter_v) &&
              NAMED(call_kind, reduce_scatter_v) && NAMED(call_kind, split) &&
              NAMED(call_kind, register_window) && NAMED(call_kind, send) &&
              NAMED(call_kind, recv) && NAMED(call_kind, graph_launch) &&
              NAMED(call_kind, register_buffer) && NAMED(call_kind, deregister) &&
              NAMED(call_kind, shrink) && NAMED(call_kind, init) && NAMED(call_kind, wait) &&
              NAMED(call_kind, close));
static_assert(NAMED(call_state, issuing) && NAMED(call_state, enqueued) &&
              NAMED(call_state, completed) && NAMED(call_state, captured) &&
              NAMED(call_state, failed));
#undef NAMED
NOTHROW(name_of(nc::call_kind::send), name_of(nc::call_state::failed));

nc::communicator alone(const nc::options& settings = quiet()) {
  return {nc::unique_id::generate(), 0, 1, gpu1, settings};
}

// The ways in which a program's functions take a communicator.
int rank_of_owner(const nc::communicator& comm) { return comm.rank(); }
int rank_of_reference(nc::communicator_ref comm) { return comm.rank(); }
template <class Api>
int rank_of_any(nc::basic_communicator<Api>& comm) {
  return comm.rank();
}

template <class Comm, class... Where>
void check_control(const Comm& comm, Where... where) {
  CHECK(comm && comm.rank(where...) == 0 && comm.size(where...) == 1);
  CHECK(comm.device(where...) == gpu1 && comm.stream(where...).device() == gpu1);
  CHECK(comm.native(where...) != nullptr && !std::invoke(&Comm::failed, comm));
  comm.set_timeout(nc::no_timeout, where...);
  comm.set_timeout(1min);
  comm.set_connect_timeout(1min, where...);
  CHECK(comm.timeout(where...) == 1min);
  comm.barrier();
  comm.wait(where...);
  comm.wait(30s, where...);
  comm.wait(comm.stream(), where...);
  comm.wait(comm.stream().native(), 30s, where...);
  comm.check(where...);
  CHECK(!comm.history(where...).empty());
  comm.abort(where...);
  CHECK(comm.failed());
  CHECK_THROWS(nc::aborted_error, comm.check());
  HAS_TYPE(int, comm.rank());
  HAS_TYPE(int, comm.size());
  HAS_TYPE(nc::stream_ref, comm.stream());
  HAS_TYPE(ncclComm_t, comm.native());
  HAS_TYPE(std::chrono::milliseconds, comm.timeout());
  NOTHROW(comm.failed(), static_cast<bool>(comm));
}

// Runs `body` in a child process, and returns its exit status once `meanwhile` has returned.
int status_of(
    const std::function<void()>& body, const std::function<void()>& meanwhile = [] {}) {
  const pid_t child = fork();
  if (child == 0) {
    body();
    runner::finish();
  }
  meanwhile();
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace

CASE_WITH_SITE(owners) {
  nc::communicator comm;
  CHECK(!comm);
  comm = nc::communicator{nc::unique_id::generate(), 0, 1, gpu1};
  comm = nc::communicator{nc::unique_id::generate().native(), 0, 1, gpu1, quiet(), where...};
  CHECK(rank_of_owner(comm) == 0 && rank_of_reference(comm) == 0 && rank_of_any(comm) == 0);
  CHECK(comm.previous_ranks(where...).empty());
  HAS_TYPE(const ints&, comm.previous_ranks());

  ncclComm_t handle = comm.release(where...);
  {
    const nc::communicator_ref borrowed{handle, where...};
    const nc::stream on{gpu1};
    CHECK(!comm && borrowed.native() == handle && borrowed.all_reduce_value(2, nc::sum, on) == 2);
    CHECK_THROWS(nc::usage_error, borrowed.stream());
  }
  comm = nc::communicator::adopt(handle);
  comm = nc::communicator::adopt(comm.release(), quiet(), where...);
  nc::communicator_ref shared = comm;
  comm.close(where...);
  CHECK(!comm && !shared && comm.rank() == 0 && sim::live().communicators == 0);

  check_control(alone(), where...);
  const auto owner = std::make_unique<nc::communicator>(alone());
  shared = *owner;
  check_control(shared, where...);
}

CASE_WITH_SITE(results) {
  sim::reset(2);
  nc::result<nc::communicator> made =
      nc::communicator::try_create(nc::unique_id::generate(), 0, 1, gpu0);
  const nc::result<nc::communicator>& readonly = made;
  CHECK(made && made.has_value() && made->size() == 1 && readonly->size() == 1);
  CHECK(&made.value() == &*made && &readonly.value() == &*readonly);
  CHECK_THROWS(nc::usage_error, made.error());
  NOTHROW(made.has_value(), static_cast<bool>(made));
  CHECK(std::move(made).value().size() == 1);
  CHECK((*nc::team::try_create()).size() == 2 && nc::team::try_create(quiet(), where...));
  CHECK(nc::team::try_create({1, 0}) && nc::team::try_create({1, 0}, quiet(), where...));

  const auto refused =
      nc::communicator::try_create(nc::unique_id::generate(), 2, 1, gpu0, quiet(), where...);
  CHECK(!refused && dynamic_cast<const nc::rank_error*>(&refused.error(where...)) != nullptr);
  CHECK_THROWS(nc::rank_error, refused.value());
}

CASE_WITH_SITE(teams) {
  sim::reset(3);
  CHECK(nc::team{}.size() == 3 && nc::team{quiet(), where...}.size() == 3);
  CHECK(nc::team({1, 0})[0].device() == gpu1);
  nc::team team{nc::device_list::all(), quiet(), where...};
  const nc::team& readonly = team;
  CHECK(team[std::size_t{1}].rank() == 1 && readonly[2].rank() == 2);
  CHECK(team.end() - team.begin() == 3 && readonly.end() - readonly.begin() == 3);
  CHECK_THROWS(nc::rank_error, team[3]);
  HAS_TYPE(int, team.size());
  HAS_TYPE(nc::communicator&, team[0]);
  HAS_TYPE(const nc::communicator&, *readonly.begin());
  NOTHROW(team.size(), team.begin(), team.end(), readonly.begin(), readonly.end(), team.failed());
  readonly.set_timeout(1min, where...);
  CHECK(team[2].timeout() == 1min);

  team.run(
      [&](nc::communicator& comm) {
        const int rank = comm.rank();
        const nc::communicator& parent = comm;
        CHECK(parent.split(rank / 2).size() == (rank < 2 ? 2 : 1));
        CHECK(parent.split(0, -rank, where...).rank() == 2 - rank);
        const nc::communicator child =
            parent.split(rank == 0 ? nc::no_color : 0, 0, quiet(), where...);
        CHECK(rank == 0 ? !child : child.timeout() == 30s);
        if (nc::nccl_version() < 22700) {
          CHECK_THROWS(nc::unsupported_error, parent.shrink({(rank + 1) % 3}));
        } else if (rank != 1) {
          CHECK(parent.shrink({1}, where...).previous_ranks() == ints{0, 2});
        }
      },
      where...);
  readonly.wait(where...);
  readonly.wait(30s, where...);
  readonly.check(where...);
  team.close(where...);
  CHECK(!team[0]);

  team = nc::team{quiet()};
  const std::vector<nc::team> parts = team.split([](int rank) { return rank % 2; }, where...);
  CHECK(parts.size() == 2 && parts[0].size() == 2 && parts[1][0].device() == gpu1);
  CHECK(!readonly.failed());
  readonly.abort(where...);
  CHECK(readonly.failed());
  CHECK_THROWS(nc::aborted_error, team.check());
}

CASE(option_fields) {
  nc::options settings;
  CHECK(settings.timeout == 10min && settings.connect_timeout == 10min &&
        settings.warn_after == 1min);
  CHECK(!settings.check_calls && !settings.blocking && settings.on_failure && !settings.configure);
  CHECK(settings.tracer.begin == nullptr && settings.tracer.end == nullptr);
  setenv("NCCLPP_TIMEOUT", "1.5min", 1);
  setenv("NCCLPP_CONNECT_TIMEOUT", "40", 1);
  CHECK(nc::options{}.timeout == 90s && nc::options{}.connect_timeout == 40s);

  settings.warn_after = 20s;
  settings.blocking = false;
  settings.cga_cluster_size = 2;
  settings.min_ctas = 3;
  settings.max_ctas = 4;
  settings.net_name = "Socket";
  settings.split_share = true;
  if (NCCL_VERSION_CODE >= 22800) {
    settings.traffic_class = 5;
    settings.comm_name = "model";
    settings.collnet_enable = true;
    settings.cta_policy = 1;
    settings.shrink_share = true;
    settings.nvls_ctas = 6;
    settings.channels_per_net_peer = 8;
    settings.nvlink_centric_sched = true;
  }
  int configured = 0;
  settings.configure = [&](ncclConfig_t& c) {
    ++configured;
    CHECK(c.blocking == 0 && c.cgaClusterSize == 2 && c.minCTAs == 3 && c.maxCTAs == 4);
    CHECK(same(c.netName, "Socket") && c.splitShare == 1);
#if NCCL_VERSION_CODE >= 22800
    CHECK(c.trafficClass == 5 && same(c.commName, "model") && c.collnetEnable == 1);
    CHECK(c.CTAPolicy == 1 && c.shrinkShare == 1 && c.nvlsCTAs == 6);
    CHECK(c.nChannelsPerNetPeer == 8 && c.nvlinkCentricSched == 1);
#endif
  };
  CHECK(alone(settings).all_reduce_value(2, nc::sum) == 2 && configured > 0);
}

CASE(history_and_tracer) {
  int traced = 0;
  nc::options settings = quiet();
  settings.tracer = nc::call_tracer{
      [](const nc::call_record&, void* total) noexcept { *static_cast<int*>(total) += 10; },
      [](const nc::call_record&, void* total) noexcept { *static_cast<int*>(total) += 1; },
      &traced};
  CHECK(settings.tracer.context == &traced);
  const nc::communicator comm = alone(settings);
  nc::device_buffer<float> x(gpu1, 5);
  const auto before = std::chrono::steady_clock::now();
  traced = 0;
  comm.reduce(x, nc::max, 0, {}, elsewhere);
  CHECK(traced == 11);
  comm.wait();

  const nc::call_history calls = comm.history();
  const nc::call_record& call = calls.back();
  CHECK(!calls.empty() && &calls[calls.size() - 1] == &call && &*calls.begin() == &calls.front());
  CHECK(&*(calls.end() - 1) == &call);
  NOTHROW(calls.size(), calls.empty(), calls[0], calls.front(), calls.back(), calls.begin(),
          calls.end());
  CHECK(call.number == 1 && call.count == 5 && call.where.line == 7 && call.peer == 0);
  CHECK(call.time >= before && call.kind == nc::call_kind::reduce);
  CHECK(call.type == nc::datatype::float32 && call.reduction == nc::reduction_kind::max);
  CHECK(call.state == nc::call_state::completed && nc::call_record{}.peer == -1);
  CHECK(contains(to_string(call), "elsewhere.cpp:7"));
  CHECK(contains(calls.to_json(), "ncclpp-history") && contains(calls.to_trace(), "traceEvents"));
}

CASE(a_timeout_names_the_rank) {
  std::atomic<int> handled{0};
  nc::options settings = quiet();
  settings.check_calls = nc::call_check::off;
  settings.on_failure = [&](const nc::error&) { ++handled; };
  {
    nc::team team{{0, 1}, settings};
    team.run([](nc::communicator& comm) { comm.barrier(); });
    team.wait();
    team.set_timeout(200ms);
    ints suspects;
    try {
      team[0].barrier();
      team.wait();
    } catch (const nc::timeout_error& failure) {
      suspects = failure.suspects();
    }
    CHECK(suspects == ints{1});
  }
  CHECK(handled == 1);
}

CASE(a_mismatch_is_found) {
  for (const nc::call_check mode : {nc::call_check::background, nc::call_check::strict}) {
    nc::options settings = quiet();
    settings.check_calls = mode;
    nc::team team{{0, 1}, settings};
    CHECK_THROWS(nc::call_mismatch_error, team.run([](nc::communicator& comm) {
      nc::device_buffer<int> x(comm.device(), 4);
      comm.broadcast(x, comm.rank());
      comm.wait();
    }));
  }
}

CASE(a_failure_can_end_the_process) {
  CHECK(status_of([] {
          nc::options settings;
          settings.on_failure = nc::log_failure;
          settings.on_failure = nc::exit_on_failure;
          settings.on_failure(nc::error{"an expected failure", {}});
        }) == 70);
}

CASE_WITH_SITE(jobs_of_one_rank) {
  const nc::placement place{0, 1, 0, 1};
  int broadcasts = 0;
  const nc::job jobs[] = {nc::job::from_environment(where...),
                          nc::job::from_address(place, "127.0.0.1:29500", where...),
                          nc::job::from_file(place, "job" + std::to_string(getpid()), where...),
                          nc::job::from_broadcast(
                              place, [&](void*, std::size_t) { ++broadcasts; }, where...)};
  std::string launchers;
  for (const nc::job& job : jobs) {
    CHECK(job.rank() == 0 && job.size() == 1 && job.local_rank() == 0);
    HAS_TYPE(std::string_view, job.launcher());
    NOTHROW(job.rank(), job.size(), job.local_rank(), job.launcher());
    (launchers += job.launcher()) += ' ';
  }
  CHECK(launchers == "none address file broadcast " && broadcasts == 1);
  CHECK(nc::connect(jobs[0]).device() == gpu0 && nc::connect(jobs[0], gpu1).device() == gpu1);
  CHECK(nc::connect(jobs[2], quiet(), where...).timeout() == 30s);
  CHECK(nc::connect(jobs[3], gpu1, quiet(), where...).device() == gpu1);
}

CASE_WITH_SITE(a_job_recovers) {
  const std::string file = "job" + std::to_string(getpid());
  const auto join = [&](int rank) {
    nc::communicator comm = nc::connect(nc::job::from_file({rank, 2, rank, 2}, file), quiet());
    CHECK(comm.all_reduce_value(1, nc::sum) == 2);
    return comm;
  };
  int go[2] = {};
  CHECK(pipe(go) == 0);
  const auto dies = [&] {
    const nc::communicator comm = join(0);
    close(go[1]);  // so that the read ends if the other rank crashes
    char byte = 0;
    _exit(read(go[0], &byte, 1) == 1 ? 3 : 4);
  };
  const auto survives = [&] {
    nc::communicator comm = join(1);
    CHECK(write(go[1], "!", 1) == 1);
    CHECK_THROWS(nc::peer_lost_error, comm.all_reduce_value(1, nc::sum));
    comm = nc::recover(std::move(comm), where...);
    CHECK(comm.previous_ranks() == ints{1} && comm.all_reduce_value(1, nc::sum) == 1);
  };
  CHECK(status_of(dies, survives) == 3);
}
