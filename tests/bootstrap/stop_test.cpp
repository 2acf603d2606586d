// options.stop, where what it has to end is stuck inside NCCL or waits for a frozen process.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>

#include "elastic.hpp"

namespace elastic {
namespace stop_test {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;
using std::chrono::milliseconds;

/// Of three processes, this one is told to stop. It is the joiner where there is one.
constexpr int stopped = 2;

struct scenario {
  std::string call;
  int faulty;         ///< The process that is stuck.
  std::string fault;  ///< As for plan_fault. "now" is the step just before the call.
};

std::atomic<bool> flag{false};

/// The call of the scenario, once all that comes before it is done.
std::function<void()> prepare(rank_context& self, const std::string& call, communicator& comm,
                              const nc::options& chosen) {
  if (call == "connect") return [&] { comm = connect(self, 3, chosen); };
  if (call == "join" && self.rank() == stopped) {
    return [&] { comm = join(self, "invitation", chosen); };
  }
  comm = connect(self, call == "join" ? 2 : 3, chosen);
  if (call == "join") {
    if (self.rank() == 0) self.put("invitation", comm.invite());
    return [&] { grow_to(comm, 3); };
  }
  if (call != "first call") check_sum(comm);
  if (call == "recover") return [&] { comm = nc::recover(std::move(comm)); };
  if (call == "split") return [&] { (void)comm.split(0); };
  if (call == "free" || call == "copy") {
    return [&, call] {
      nc::device_buffer<float> x{comm.device(), 4};
      nc::device_buffer<float> y{comm.device(), 4};
      const nc::stream other{comm.device()};
      comm.all_reduce(x, nc::sum);
      if (call == "free") x = {};
      support::eventually([&] { return comm.failed(); });
      if (call == "copy") nc::copy(x, y, other);
      comm.wait();
    };
  }
  if (call == "close") return [&] { comm.close(); };
  return [&] {
    nc::device_buffer<float> freed_in_unwinding{comm.device(), 4};
    comm.all_reduce(freed_in_unwinding, nc::sum);
    comm.wait();
  };
}

NCCLPP_RANK_PROGRAM(told_to_stop) {
  nc::options chosen = settings();
  if (self.rank() == stopped) chosen.stop = &flag;
  communicator comm;
  const std::function<void()> call = prepare(self, self.argument(), comm, chosen);
  self.barrier();
  const bool is_faulty = self.rank() == self.get_value<int>("faulty");
  if (is_faulty) plan_fault(self, self.get("planned"));
  reach("now");
  if (self.get("planned") == "now freeze") {
    (void)self.get("fault");
    std::this_thread::sleep_for(20ms);  // The signal follows the message.
  }

  std::thread scheduler{[&] {
    (void)self.get("fault");
    std::this_thread::sleep_for(support::on_simulator() ? 100ms : 1000ms);
    if (self.rank() == stopped) self.put_value("began", support::clock::now());
    flag = true;
  }};
  std::string ending = "nothing was thrown";
  try {
    call();
  } catch (const nc::aborted_error& failure) {
    ending = std::string{"aborted_error: "} + failure.what();
  } catch (const nc::error& failure) {
    ending = failure.what();
  }
  if (self.rank() == stopped) self.put_value("ended", support::clock::now());
  self.put("ending" + std::to_string(self.rank()), ending);
  scheduler.join();
  for (;;) ::pause();
}

struct result {
  milliseconds took;
  bool is_right;  ///< The errors are the promised ones.
  std::string report;
};

result run(const scenario& chosen) {
  support::ranks job{"told_to_stop", 3, launch(chosen.call)};
  const support::mailbox& mail = job.mail();
  mail.put("planned", chosen.fault);
  mail.put_value("faulty", chosen.faulty);
  const std::string own = mail.get("ending2");
  // In the other calls, the healthy rank goes on without the stopped one.
  const bool hears = chosen.call != "join" && chosen.call != "recover" && chosen.call != "close";
  const std::string heard = hears ? mail.get(chosen.faulty == 0 ? "ending1" : "ending0") : "";
  const auto time = [&](const char* key) {
    return mail.get_value<support::clock::time_point>(key);
  };
  return {std::chrono::duration_cast<milliseconds>(time("ended") - time("began")),
          (StartsWith("aborted_error") && ContainsSubstring("options.stop")).match(own) &&
              (!hears || ContainsSubstring("left on purpose").match(heard)),
          own + '\n' + heard + '\n' + job[stopped].output()};
}

/// The promise is 0.2 s. A busy machine gets several tries, and a sanitizer more time.
void check_stops(const scenario& chosen) {
  const milliseconds limit = support::under_sanitizer() ? 1500ms : 200ms;
  result last = run(chosen);
  for (int tries = 1; tries < 5 && (last.took > limit || !last.is_right); ++tries)
    last = run(chosen);
  std::printf("options.stop ended %s (%s on rank %d) in %d ms\n", chosen.call.c_str(),
              chosen.fault.c_str(), chosen.faulty, static_cast<int>(last.took.count()));
  INFO(last.report);
  CHECK(last.is_right);
  CHECK(last.took.count() <= limit.count());
}

// Rank 0 is the coordinator of the side channel, so without it another has to take over first.
TEST_CASE("options.stop ends an init that waits inside NCCL for a frozen rank", "[gpu]") {
  check_stops({"connect", GENERATE(0, 1), "init freeze"});
}

TEST_CASE("options.stop ends an init from which NCCL never returns") {
  check_stops({GENERATE("connect", "recover", "join"), stopped, "init hang"});
}

TEST_CASE("options.stop ends a wait beside a frozen coordinator", "[gpu]") {
  check_stops({"wait", 0, "now freeze"});
}

TEST_CASE("options.stop ends every other call beside a frozen rank") {
  check_stops({GENERATE("first call", "split", "close", "recover", "join"), 0, "now freeze"});
}

TEST_CASE("options.stop ends a free or a copy behind a call that waits for a frozen rank") {
  check_stops({GENERATE("free", "copy"), 1, "now freeze"});
}

TEST_CASE("options.stop ends a recovery or a join in whose init another rank freezes") {
  check_stops({GENERATE("recover", "join"), 1, "init freeze"});
}

/// The flag is set during an all-reduce, which launches its kernel once the failure is known.
struct late_api : nc::linked_api {
  static inline const nc::communicator_base* comm = nullptr;
  static inline std::atomic<bool> aborted{false};
  static inline support::clock::time_point stopped_at;
  static inline support::clock::time_point aborted_at;

  static ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count,
                                    ncclDataType_t type, ncclRedOp_t op, ncclComm_t handle,
                                    cudaStream_t stream) {
    if (comm != nullptr) {
      stopped_at = support::clock::now();
      flag = true;
      while (!comm->failed()) std::this_thread::yield();
    }
    return linked_api::ncclAllReduce(in, out, count, type, op, handle, stream);
  }
  static ncclResult_t ncclCommAbort(ncclComm_t handle) {
    aborted_at = support::clock::now();
    aborted = true;
    return linked_api::ncclCommAbort(handle);
  }
};

NCCLPP_RANK_PROGRAM(stopped_in_a_launch) {
  nc::options chosen = settings();
  chosen.stop = &flag;
  chosen.blocking = self.argument() == "blocking";
  const nc::placement place{self.rank(), 2, self.rank(), 2};
  const auto comm = nc::connect<late_api>(nc::job::from_file(place, self.folder() + "/ticket"),
                                          nc::device{self.device()}, chosen);
  nc::device_buffer<float> x{comm.device(), 4};
  comm.all_reduce(x, nc::sum);
  comm.wait();
  self.barrier();
  if (self.rank() == 1) plan_fault(self, "now freeze");
  reach("now");
  (void)self.get("fault");
  std::this_thread::sleep_for(20ms);
  late_api::comm = &comm;
  CHECK_THROWS_AS(comm.all_reduce(x, nc::sum), nc::aborted_error);
  self.put_value("threw first", !late_api::aborted);
  support::eventually([] { return late_api::aborted.load(); });
  self.put_value("held back", late_api::aborted_at - late_api::stopped_at);
  for (;;) ::pause();
}

// Its abort would give garbage to a rank that has not heard of the failure.
TEST_CASE("a kernel launched as options.stop is set leaves the others their time to acknowledge") {
  // Before 2.22, all calls are non-blocking.
  const support::launch_options mode = launch(GENERATE("blocking", "non-blocking"), "22809");
  support::clock::duration held_back{};
  bool threw_first = false;
  // On a busy machine, the launch may come later than the 40 ms that ncclpp waits for one.
  for (int tries = 0; tries < 5 && (held_back < 180ms || !threw_first); ++tries) {
    const support::ranks job{"stopped_in_a_launch", 2, mode};
    held_back = job.mail().get_value<support::clock::duration>("held back");
    threw_first = job.mail().get_value<bool>("threw first");
  }
  CHECK(held_back >= 180ms);
  CHECK(threw_first);
}

}  // namespace stop_test
}  // namespace elastic
