// Devices, streams, events, memory, graphs and peer access.

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "cases.hpp"

namespace {

static_assert(gpu1.index() == 1 && gpu0 == nc::device{0} && gpu0 != gpu1 && gpu0 < gpu1);
static_assert(std::is_trivially_copyable_v<nc::device> && only_explicitly<nc::device, int>);
static_assert(copyable<nc::device_list>);
static_assert(!std::is_move_constructible_v<nc::device_guard>);
static_assert(only_explicitly<nc::device_guard, nc::device>);

static_assert(move_only<nc::stream> && move_only<nc::event> && move_only<nc::graph>);
static_assert(move_only<nc::device_buffer<int>> && move_only<nc::pinned_buffer<int>>);
static_assert(move_only<nc::peer_access> && only_explicitly<bool, nc::peer_access>);
static_assert(only_explicitly<nc::stream, nc::device> && only_explicitly<nc::event, nc::device>);
static_assert(std::is_nothrow_default_constructible_v<nc::device_buffer<int>>);
static_assert(std::is_nothrow_default_constructible_v<nc::pinned_buffer<int>>);
static_assert(std::is_nothrow_default_constructible_v<nc::device_span<int>>);
static_assert(std::is_nothrow_default_constructible_v<nc::any_span>);
static_assert(std::is_trivially_copyable_v<nc::stream_ref>);
static_assert(std::is_trivially_copyable_v<nc::device_span<int>>);
static_assert(std::is_trivially_copyable_v<nc::any_span>);
static_assert(std::is_same_v<nc::device_buffer<int>::value_type, int>);
static_assert(std::is_same_v<nc::pinned_buffer<int>::value_type, int>);
static_assert(std::is_same_v<nc::device_span<const int>::value_type, int>);

// What the manual says does not compile.
static_assert(!std::is_constructible_v<nc::stream_ref, int>);
static_assert(!std::is_constructible_v<nc::stream_ref, std::nullptr_t>);
static_assert(!std::is_constructible_v<nc::stream_ref, nc::stream>);
static_assert(!std::is_constructible_v<nc::device_span<int>, nc::device_buffer<int>>);
static_assert(!std::is_constructible_v<nc::device_span<int>, const nc::device_buffer<int>&>);
static_assert(!std::is_constructible_v<nc::any_span, nc::device_buffer<int>>);

static_assert(same(name_of(nc::peer_state::enabled), "enabled"));
static_assert(same(name_of(nc::peer_state::already_enabled), "already_enabled"));
static_assert(same(name_of(nc::peer_state::same_device), "same_device"));
static_assert(same(name_of(nc::peer_state::unsupported), "unsupported"));

// The shapes of other libraries' streams and buffers.
struct stream_with_get {
  cudaStream_t handle;
  cudaStream_t get() const { return handle; }
};
struct stream_with_value {
  cudaStream_t handle;
  cudaStream_t value() const { return handle; }
};
struct fancy_pointer {
  int* address;
  int* get() const { return address; }
};
struct foreign_buffer {
  int* address;
  int count;
  fancy_pointer data() const { return {address}; }
  int size() const { return count; }
};

// What device_buffer and pinned_buffer have in common. `buffer` holds 1, 2, 3 and 4.
template <class Buffer, class... Where>
void check_owner(Buffer buffer, Where... where) {
  const nc::stream on{gpu1};
  const Buffer& readonly = buffer;
  CHECK(buffer.size() == 4 && buffer.size_bytes() == 16 && !buffer.empty() && Buffer{}.empty());
  CHECK(buffer.data() == readonly.data() && buffer.native() == readonly.native());
  HAS_TYPE(int*, buffer.data());
  HAS_TYPE(int*, buffer.native());
  HAS_TYPE(const int*, readonly.data());
  HAS_TYPE(const int*, readonly.native());
  HAS_TYPE(std::size_t, buffer.size());
  HAS_TYPE(nc::device_span<int>, buffer.subspan(0, 1));
  HAS_TYPE(nc::device_span<int>, buffer.part(0, 1));
  HAS_TYPE(nc::device_span<const int>, readonly.subspan(0, 1));
  HAS_TYPE(nc::device_span<const int>, readonly.part(0, 1));
  NOTHROW(buffer.data(), buffer.native(), readonly.data(), readonly.native(), buffer.size(),
          buffer.size_bytes(), buffer.empty(), buffer.release());
  CHECK(buffer.subspan(1, 2, where...).to_host(on) == ints{2, 3});
  CHECK(readonly.subspan(3, 1, where...).to_host(on) == ints{4});
  CHECK(buffer.part(1, 2, where...).to_host(on) == ints{3, 4});
  CHECK(readonly.part(0, 2, where...).to_host(on) == ints{1, 2});
  buffer = Buffer::adopt(buffer.release(), 4);
  CHECK(buffer.part(0, 1).to_host(on) == ints{1, 2, 3, 4});
}

}  // namespace

CASE_WITH_SITE(devices) {
  sim::reset(2);
  CHECK(nc::device::count(where...) == 2);
  CHECK(gpu1.attribute(cudaDevAttrComputeCapabilityMajor, where...) == 9);
  const std::string bus_id = gpu1.bus_id(where...);
  CHECK(!bus_id.empty() && bus_id != gpu0.bus_id());
  CHECK(std::set<nc::device>{gpu1, gpu0, gpu1}.size() == 2);
  {
    const nc::device_guard guard{gpu1, where...};
    CHECK(nc::device::current(where...) == gpu1);
  }
  CHECK(nc::device::current() == gpu0);

  const std::vector<nc::device> both{gpu0, gpu1};
  const auto is_both = [&](const nc::device_list& list) {
    NOTHROW(list.size(), list.empty(), list[0], list.begin(), list.end());
    return list.size() == 2 && !list.empty() && list[1] == gpu1 &&
           std::equal(list.begin(), list.end(), both.begin());
  };
  CHECK(is_both({0, 1}) && is_both({gpu0, gpu1}) && is_both(both) && is_both(ints{0, 1}));
  CHECK(is_both(nc::device_list::all(where...)) && nc::device_list{}.empty());
}

CASE_WITH_SITE(streams_and_events) {
  nc::stream normal{gpu1};
  const nc::stream high{gpu1, nc::stream_priority::high, where...};
  CHECK(normal.device(where...) == gpu1 && high.priority(where...) < normal.priority());
  CHECK(nc::stream{gpu1, nc::stream_priority::normal}.priority() == 0);
  CHECK(nc::stream{gpu1, -1, where...}.priority() == -1);
  cudaStream_t handle = normal.native();
  normal = nc::stream::adopt(normal.release(), gpu1, where...);
  CHECK(normal.native() == handle);

  const nc::stream_ref ref = normal;
  const nc::stream_ref raw = handle;
  CHECK(ref == raw && ref != high && ref.native() == handle && ref.priority(where...) == 0);
  CHECK(ref.device() == std::optional{gpu1});
  CHECK(ref == stream_with_get{handle} && ref == stream_with_value{handle});
  CHECK(nc::stream_ref::null_stream().native() == cudaStreamLegacy);
  CHECK(nc::stream_ref::per_thread().native() == cudaStreamPerThread);

  nc::event start{gpu1, nc::event_timing::on, where...};
  nc::event stop{gpu1, nc::event_timing::on};
  nc::event untimed{gpu1, nc::event_timing::off};
  untimed = nc::event::adopt(nc::event{gpu1}.release(), gpu1);
  CHECK(untimed.native() != nullptr && untimed.device(where...) == gpu1);
  NOTHROW(normal.native(), normal.release(), ref.native(), ref.device(), ref == raw, ref != raw,
          nc::stream_ref{handle}, nc::stream_ref::null_stream(), nc::stream_ref::per_thread(),
          start.native(), start.release(), nc::event::adopt(nullptr, gpu1));

  sim::hold(handle);
  start.record(normal, where...);
  stop.record(ref);
  const nc::stream behind[] = {nc::stream{gpu1}, nc::stream{gpu1}, nc::stream{gpu1},
                               nc::stream{gpu1}};
  behind[0].wait_for(normal, where...);
  behind[1].wait_for(stop, where...);
  nc::stream_ref{behind[2]}.wait_for(normal, where...);
  nc::stream_ref{behind[3]}.wait_for(stop, where...);
  for (const nc::stream& each : behind) CHECK(!each.done(where...));
  CHECK(!ref.done(where...) && !stop.done(where...));
  sim::release(handle);
  stop.synchronize(where...);
  ref.synchronize(where...);
  for (const nc::stream& each : behind) each.synchronize(where...);
  CHECK(ref.done() && stop.done() && behind[3].done());
  HAS_TYPE(std::chrono::duration<double>, stop.since(start));
  CHECK(stop.since(start, where...) >= 0s);
}

CASE_WITH_SITE(device_buffers) {
  const nc::stream on{gpu1};
  const ints values{1, 2, 3, 4};
  check_owner(nc::device_buffer<int>(gpu1, values), where...);
  CHECK(nc::device_buffer<int>(gpu1, 3).size() == 3);
  CHECK(nc::device_buffer<int>(gpu1, {3}).to_host(on) == ints{3});
  CHECK(nc::device_buffer<int>(on, 3, where...).device(where...) == gpu1);
  const std::vector<bool> flags{true, false};
  CHECK(nc::device_buffer<bool>(gpu1, flags).to_host(on) == flags);
  for (const auto kind :
       {nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl}) {
    nc::device_buffer<int> x(gpu1, 4, kind, where...);
    CHECK(nc::device_buffer<int>::adopt(x.release(), 4, kind, where...).kind() == kind);
    CHECK(nc::device_buffer<int>(gpu1, values, kind, where...).to_host(on, where...) == values);
    CHECK(nc::device_buffer<int>(gpu1, {1, 2, 3, 4}, kind, where...).to_host(on) == values);
    NOTHROW(x.kind());
  }
  CHECK_THROWS(nc::out_of_memory_error, nc::device_buffer<int>(gpu1, std::size_t{1} << 40));
}

CASE_WITH_SITE(pinned_buffers) {
  const ints values{1, 2, 3, 4};
  check_owner(nc::pinned_buffer<int>(values, where...), where...);
  check_owner(nc::pinned_buffer<int>(gpu1, values, where...));
  check_owner(nc::pinned_buffer<int>(gpu1, {1, 2, 3, 4}, where...));
  CHECK(nc::pinned_buffer<int>(3, where...).size() == 3);

  nc::pinned_buffer<int> x(gpu1, 4, where...);
  x = nc::pinned_buffer<int>::adopt(x.release(), 4, where...);
  const nc::pinned_buffer<int>& readonly = x;
  std::fill(x.begin(), x.end(), 5);
  x[1] = 6;
  CHECK(readonly[1] == 6 && ints(readonly.begin(), readonly.end()) == ints{5, 6, 5, 5});
  NOTHROW(x[0], x.begin(), x.end(), readonly[0], readonly.begin(), readonly.end());
}

CASE_WITH_SITE(spans_and_copies) {
  const nc::stream on{gpu1};
  nc::device_buffer<int> x(gpu1, {1, 2, 3, 4});
  const nc::device_span<int> all{x.data(), 4, where...};
  const nc::device_span<const int> readonly = all;
  HAS_TYPE(nc::device_span<int>, nc::device_span{x});
  HAS_TYPE(nc::device_span<const int>, nc::device_span{std::as_const(x)});
  HAS_TYPE(nc::device_span<int>, nc::device_span{x.data(), 4});
  HAS_TYPE(std::optional<nc::device>, all.device());
  NOTHROW(all.data(), all.size(), all.size_bytes(), all.empty(), all.device());
  CHECK(readonly.data() == x.data() && all.size() == 4 && all.size_bytes() == 16 && !all.empty());
  CHECK(all.device() == gpu1 && nc::device_span<int>{}.empty());
  CHECK(all.subspan(1, 2, where...).part(1, 2, where...).to_host(on, where...) == ints{3});
  CHECK(nc::device_span<int>(foreign_buffer{x.data(), 2}, where...).to_host(on) == ints{1, 2});

  const nc::any_span any{x.data(), 4, nc::datatype::int32, where...};
  const nc::any_span input{readonly.data(), 4, nc::datatype::int32, where...};
  const nc::any_span converted = x;
  CHECK(any.data() == x.data() && any.size() == 4 && any.size_bytes() == 16 && !any.empty());
  CHECK(any.writable() && !input.writable() && any.device() == gpu1 && nc::any_span{}.empty());
  CHECK(converted.type() == nc::datatype::int32 && any.reductions() == nc::reducible::fully);
  CHECK(nc::any_span(all, where...).subspan(1, 2, where...).part(1, 2, where...).data() ==
        x.data() + 2);
  HAS_TYPE(void*, any.data());
  NOTHROW(any.data(), any.size(), any.size_bytes(), any.empty(), any.type(), any.reductions(),
          any.writable(), any.device());

  nc::device_buffer<int> other(gpu0, 4);
  ints host(4);
  nc::fill_zero(x.subspan(0, 2), on, where...);
  nc::copy(input, other, on, where...);
  nc::copy(other, host, on);
  on.synchronize();
  CHECK(host == ints{0, 0, 3, 4});
  CHECK_THROWS(nc::size_error, all.subspan(3, 2));
  CHECK_THROWS(nc::pointer_error, nc::device_span<int>{host});
  CHECK_THROWS(nc::overlap_error, nc::copy(x.subspan(0, 2), x.subspan(1, 2), on));
}

CASE_WITH_SITE(graphs) {
  nc::team team{{0, 1}, quiet()};
  team.run([&](nc::communicator& comm) {
    nc::device_buffer<int> x(comm.device(), {1});
    comm.all_reduce(x, nc::sum);
    const nc::graph step = nc::capture(
        comm.stream(), [&] { comm.all_reduce(x, nc::sum); }, where...);
    CHECK(comm.history().back().state == nc::call_state::captured && step.native() != nullptr);
    HAS_TYPE(cudaGraphExec_t, step.native());
    NOTHROW(step.native());
    step.launch(comm.stream(), where...);
    step.launch(comm.stream());
    comm.wait();
    CHECK(x.to_host(comm.stream()) == ints{8});
  });
}

CASE_WITH_SITE(peers) {
  sim::reset(3);
  const nc::device gpu2{2};
  sim::set_peer_capable(0, 2, false);
  CHECK(nc::can_access_peer(gpu0, gpu1, where...) && !nc::can_access_peer(gpu0, gpu2));
  {
    const nc::peer_access scope{gpu0, gpu1, nc::on_exit::restore, where...};
    CHECK(scope && scope.state() == nc::peer_state::enabled && sim::peer_access_enabled(0, 1));
    NOTHROW(scope.state(), static_cast<bool>(scope));
  }
  CHECK(!sim::peer_access_enabled(0, 1) && !nc::peer_access{gpu0, gpu2});
  CHECK(nc::peer_access{gpu0, gpu1, nc::on_exit::keep});
  CHECK(nc::enable_peer_access(gpu0, gpu1, where...) == nc::peer_state::already_enabled);
  CHECK(nc::enable_peer_access(gpu0, gpu0) == nc::peer_state::same_device);
  const std::vector<nc::peer_link> links = nc::enable_peer_access({0, 2}, where...);
  const nc::peer_link expected{gpu0, gpu2, nc::peer_state::unsupported};
  CHECK(links.size() == 2 && links[0].from == expected.from && links[0].to == expected.to &&
        links[0].state == expected.state);

  cudaMemPool_t pool = nullptr;
  CHECK(cudaDeviceGetMemPool(&pool, 1) == cudaSuccess);
  CHECK(nc::grant_pool_access(gpu0, gpu1, where...) == nc::peer_state::enabled);
  CHECK(nc::grant_pool_access(gpu0, gpu1, pool, where...) == nc::peer_state::already_enabled);
}
