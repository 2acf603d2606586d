// Every call, on an owner and on a reference, with each form of its optional arguments.

#include <array>
#include <cstddef>
#include <optional>

#include "cases.hpp"

namespace {

// Two ranks. `tail` is nothing, a stream, or a stream and a call_site.
template <class Comm, class... Tail>
void check_calls(const Comm& comm, const Tail&... tail) {
  const int r = comm.rank();
  const bool root = r == 0;
  const nc::device_buffer<int> in(comm.device(), {r + 1, 10 * (r + 1)});
  nc::device_buffer<int> out(comm.device(), 2);
  nc::device_buffer<int> wide(comm.device(), 4);
  const auto holds = [&](nc::device_span<const int> result, const ints& expected) {
    comm.wait();
    return result.to_host(comm.stream()) == expected;
  };

  comm.all_reduce(in, out, nc::sum, tail...);
  CHECK(holds(out, {3, 30}));
  if (sizeof...(tail) == 2) CHECK(comm.history().back().where.line == elsewhere.line);
  comm.all_reduce(out, nc::sum, tail...);
  CHECK(holds(out, {6, 60}));
  comm.reduce(out, nc::sum, 0, tail...);
  CHECK(holds(out, root ? ints{12, 120} : ints{6, 60}));
  comm.broadcast(out, 0, tail...);
  CHECK(holds(out, {12, 120}));
  comm.reduce(in, out, nc::max, 0, tail...);
  CHECK(holds(out, root ? ints{2, 20} : ints{12, 120}));
  comm.broadcast(in, out, 0, tail...);
  CHECK(holds(out, {1, 10}));
  comm.all_gather(in, wide, tail...);
  CHECK(holds(wide, {1, 10, 2, 20}));
  comm.reduce_scatter(wide, out, nc::sum, tail...);
  CHECK(holds(out, {2 * (r + 1), 20 * (r + 1)}));
  comm.gather(out, wide, 0, tail...);
  CHECK(holds(wide, root ? ints{2, 20, 4, 40} : ints{1, 10, 2, 20}));
  comm.all_to_all(in, out, tail...);
  CHECK(holds(out, root ? ints{1, 2} : ints{10, 20}));
  if (root) comm.scatter(wide, out, 0, tail...);
  if (!root) comm.scatter(nc::no_buffer, out, 0, tail...);
  CHECK(holds(out, {2 * (r + 1), 20 * (r + 1)}));
  if (root) comm.send(in, 1, tail...);
  if (!root) comm.recv(out, 0, tail...);
  CHECK(holds(out, root ? ints{2, 20} : ints{1, 10}));
  comm.send_recv(in, 1 - r, out, 1 - r, tail...);
  CHECK(holds(out, {2 - r, 10 * (2 - r)}));
  comm.barrier(tail...);
  CHECK(comm.history().back().kind == nc::call_kind::barrier);
  CHECK(comm.all_reduce_value(r + 1, nc::sum, tail...) == 3);

  // Rank 0's share is one element, and rank 1's is two.
  const std::vector<std::size_t> counts{1, 2};
  const std::size_t own = root ? 1 : 2;
  const nc::device_span<int> share = out.subspan(0, own);
  const nc::device_span<int> whole = wide.subspan(0, 3);
  comm.all_gather_v(in.subspan(0, own), whole, {1, 2}, tail...);
  CHECK(holds(whole, {1, 2, 20}));
  comm.reduce_scatter_v(whole, share, counts, nc::sum, tail...);
  CHECK(holds(share, root ? ints{2} : ints{4, 40}));
  if (root) comm.gather_v(share, whole, std::array<std::size_t, 2>{1, 2}, 0, tail...);
  if (!root) comm.gather_v(share, nc::no_buffer, {}, 0, tail...);
  CHECK(holds(whole, root ? ints{2, 4, 40} : ints{1, 2, 20}));
  comm.scatter_v(whole, share, nc::count_list::from(counts.data(), 2), 1, tail...);
  CHECK(holds(share, root ? ints{1} : ints{2, 20}));
  comm.all_to_all_v(in, {0, 2}, wide.subspan(0, root ? 0 : 4), {2 * own - 2, 2 * own - 2}, tail...);
  CHECK(root || holds(wide, {1, 10, 2, 20}));
  comm.wait();
  HAS_TYPE(void, comm.all_reduce(out, nc::sum));
  NOTHROW(nc::count_list::from(nullptr, 0), nc::count_list{}, nc::count_list{counts});
}

template <class Body>
void on_two_ranks(const Body& body) {
  nc::team{{0, 1}, quiet()}.run(body);
}

}  // namespace

CASE(calls_on_an_owner) {
  on_two_ranks([](nc::communicator& comm) { check_calls(comm); });
}

CASE(calls_with_a_stream) {
  on_two_ranks([](const nc::communicator& comm) { check_calls(comm, nc::stream{comm.device()}); });
}

CASE(calls_on_a_reference_with_a_site) {
  on_two_ranks([](nc::communicator_ref comm) { check_calls(comm, comm.stream(), elsewhere); });
}

CASE(forms_of_arguments) {
  struct other_stream {
    cudaStream_t handle;
    cudaStream_t get() const { return handle; }
  };
  struct other_span {
    int* address;
    int* data() const { return address; }
    std::size_t size() const { return 1; }
  };
  on_two_ranks([](nc::communicator& comm) {
    nc::pinned_buffer<int> x(comm.device(), {1});
    cudaStream_t raw = comm.stream().native();
    comm.all_reduce(x, nc::sum, raw);
    comm.all_reduce(other_span{x.data()}, nc::sum, other_stream{raw});
    comm.all_reduce(nc::any_span{x}, nc::reduction{nc::sum}, {}, {"train.cpp", 10});
    comm.wait();
    CHECK(x[0] == 8);
  });
}

CASE_WITH_SITE(groups) {
  nc::team team{{0, 1}, quiet()};
  nc::device_buffer<int> x(gpu0, {1});
  nc::device_buffer<int> y(gpu1, {2});
  nc::group(
      [&] {
        team[0].all_reduce(x, nc::sum);
        nc::group([&] { team[1].all_reduce(y, nc::sum); });
        CHECK_THROWS(nc::usage_error, team.wait());
      },
      where...);
  CHECK(y.to_host(team[1].stream()) == ints{3});
  CHECK_THROWS(nc::device_mismatch_error, team[0].all_reduce(y, nc::sum));
  CHECK_THROWS(nc::rank_error, team[0].broadcast(x, 2));
  CHECK_THROWS(nc::size_error, team[0].all_gather(x, x));
  team.wait();
}

CASE_WITH_SITE(registrations) {
  static_assert(move_only<nc::registration>);
  static_assert(std::is_nothrow_default_constructible_v<nc::registration>);
  on_two_ranks([&](nc::communicator& comm) {
    nc::device_buffer<int> x(comm.device(), 1024, nc::memory_kind::nccl);
    nc::registration held;
    CHECK(held.native() == nullptr);
    held = comm.register_buffer(x, where...);
    CHECK(held.native() != nullptr);
    HAS_TYPE(void*, held.native());
    NOTHROW(held.native());
    if (nc::nccl_version() < 22700) {
      CHECK_THROWS(nc::unsupported_error, comm.register_window(x));
      return;
    }
    CHECK(comm.register_window(x).native() != nullptr);
    CHECK(comm.register_window(x, nc::window_kind::symmetric).native() != nullptr);
    CHECK(comm.register_window(x, nc::window_kind::plain, where...).native() != nullptr);
  });
}
