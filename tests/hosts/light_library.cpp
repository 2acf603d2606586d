// Uses every member of a communicator, from a header that does not bring in the runtime.

#ifdef NCCLPP_NO_RUNTIME
#include <ncclpp_single.hpp>
#else
#include <ncclpp/communicator.hpp>
#endif

namespace nc = ncclpp;
using namespace std::chrono_literals;

namespace {

using buffer = nc::device_buffer<int>;

// With one rank, each of these copies `in` to `out`.
const std::function<void(const nc::communicator&, const buffer&, buffer&)> copies[] = {
    [](auto& comm, auto& in, auto& out) { comm.all_reduce(in, out, nc::sum); },
    [](auto& comm, auto& in, auto& out) { comm.reduce(in, out, nc::max, 0); },
    [](auto& comm, auto& in, auto& out) { comm.reduce_scatter(in, out, nc::min); },
    [](auto& comm, auto& in, auto& out) { comm.broadcast(in, out, 0); },
    [](auto& comm, auto& in, auto& out) { comm.all_gather(in, out); },
    [](auto& comm, auto& in, auto& out) { comm.all_to_all(in, out); },
    [](auto& comm, auto& in, auto& out) { comm.gather(in, out, 0); },
    [](auto& comm, auto& in, auto& out) { comm.scatter(in, out, 0); },
    [](auto& comm, auto& in, auto& out) { comm.all_gather_v(in, out, {1}); },
    [](auto& comm, auto& in, auto& out) { comm.reduce_scatter_v(in, out, {1}, nc::sum); },
    [](auto& comm, auto& in, auto& out) { comm.gather_v(in, out, {1}, 0); },
    [](auto& comm, auto& in, auto& out) { comm.scatter_v(in, out, {1}, 0); },
    [](auto& comm, auto& in, auto& out) { comm.all_to_all_v(in, {1}, out, {1}); },
    [](auto& comm, auto& in, auto& out) { comm.send_recv(in, 0, out, 0); },
    [](auto& comm, auto& in, auto& out) {
      nc::group([&] {
        comm.send(in, 0);
        comm.recv(out, 0);
      });
    },
    [](auto& comm, auto& in, auto& out) {
      const nc::graph step = nc::capture(comm.stream(), [&] { comm.all_gather(in, out); });
      step.launch(comm.stream());
      comm.wait();
    },
};

}  // namespace

/// `comm` is rank 0 of two, whose peer splits twice and then idles. Returns what went wrong.
[[gnu::visibility("default")]] std::string use_every_member(nc::communicator& comm) {
  std::string wrong;
  const auto expect = [&](bool holds, int line = __builtin_LINE()) {
    if (!holds) wrong += "line " + std::to_string(line) + "; ";
  };
  const bool has_windows_and_shrink = nc::nccl_version() >= 22700;
  nc::communicator alone = comm.split(comm.rank());
  const buffer in{alone.device(), {7}};
  for (const auto& copy : copies) {
    buffer out{alone.device(), {0}};
    copy(alone, in, out);
    expect(out.to_host(alone.stream())[0] == 7);
  }
  alone.barrier();
  expect(alone.all_reduce_value(5, nc::sum) == 5 && alone.size() == 1);
  {
    buffer registered{alone.device(), 1024, nc::memory_kind::nccl};
    const nc::registration plain = alone.register_buffer(registered);
    if (has_windows_and_shrink) (void)alone.register_window(registered);
  }
  alone.check();
  expect(alone.history().to_json().find("reduce_scatter_v") != std::string::npos);
  alone.set_connect_timeout(30s);
  alone.close();
  expect(!alone);

  nc::communicator released = comm.split(comm.rank(), 0, nc::options{});
  ncclComm_t handle = released.release();
  expect(nc::communicator_ref{handle}.size() == 1 && ncclCommDestroy(handle) == ncclSuccess);

  if (has_windows_and_shrink) {
    const nc::communicator shrunk = comm.shrink({1});
    expect(shrunk.previous_ranks() == std::vector<int>{0} && shrunk.native() != nullptr);
    shrunk.abort();
    expect(shrunk.failed());
  }

  buffer unanswered{comm.device(), {1}};
  comm.set_timeout(100ms);
  try {
    comm.all_reduce(unanswered, nc::sum);
    (void)unanswered.to_host(comm.stream());
    expect(false);
  } catch (const nc::timeout_error&) {
    expect(comm.timeout() == 100ms);
  }
  return wrong;
}
