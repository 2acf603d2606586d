// The flight recorder, its two JSON forms, and tracers.

#include "machine.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <ncclpp/nvtx.hpp>
#endif

namespace runtime_test {
namespace {

std::vector<std::string> described(const nc::call_history& history) {
  std::vector<std::string> lines;
  for (const nc::call_record& call : history) {
    lines.push_back(to_string(call) + ": " + name_of(call.state));
  }
  return lines;
}

/// A call of each shape and in each final state: what history_v1.json records.
nc::call_history history_of_a_failed_run() {
  two_ranks two{patient(), /*connected=*/false};
  nc::device_buffer<std::int32_t> ids{nc::device{0}, 3};
  nc::device_buffer<std::int32_t> peer_ids{nc::device{1}, 3};
  nc::group([&] {
    two.comm.all_reduce(two.x, nc::sum, {}, {"train.cpp", 10});
    two.comm.broadcast(ids, 1, {}, {"train.cpp", 11});
    two.comm.send(two.x, 1, {}, {"train.cpp", 12});
    two.comm.barrier({}, {"a \"b\"\\\n\x01\xc3\xa9\xf0\x9f\x99\x82\xff\xe2\x82.cpp", 13});
    two.peer.all_reduce(two.y, nc::sum);
    two.peer.broadcast(peer_ids, 1);
    two.peer.recv(two.y, 0);
    two.peer.barrier();
  });
  two.comm.wait();
  const nc::graph step = nc::capture(two.comm.stream(), [&] {
    two.comm.reduce(two.x, nc::min, 0, {}, {"train.cpp", 14});
  });
  step.launch(two.comm.stream(), {"train.cpp", 15});
  CHECK_THROWS_AS(two.comm.wait(brief), nc::timeout_error);
  return two.comm.history();
}

std::vector<std::string> traced;

}  // namespace

TEST_CASE_METHOD(machine, "the history holds each call's number, arguments, place and state") {
  const clock::time_point before = clock::now();
  const nc::call_history history = history_of_a_failed_run();
  std::vector<std::string> lines = described(history);
  REQUIRE(lines.size() == 6);
  lines.erase(lines.begin() + 3);
  CHECK(lines ==
        std::vector<std::string>{"all_reduce #1 (8 x float32, sum) at train.cpp:10: completed",
                                 "broadcast #2 (3 x int32, root 1) at train.cpp:11: completed",
                                 "send #1 (8 x float32, to rank 1) at train.cpp:12: completed",
                                 "reduce #4 (8 x float32, min, root 0) at train.cpp:14: captured",
                                 "graph_launch #1 at train.cpp:15: failed"});
  CHECK(before <= history.front().time);
  CHECK(history.front().time < history.back().time);
  CHECK(history.back().time <= clock::now());
}

TEST_CASE_METHOD(machine, "a call is recorded where the program made it") {
  const nc::communicator comm = lone_rank();
  CHECK(comm.history().empty());
  CHECK_THROWS_AS(comm.send(nc::device_span<float>{}, 5), nc::usage_error);
  comm.barrier();
  const int line = __LINE__ - 1;
  comm.wait();
  const nc::call_history history = comm.history();
  REQUIRE(history.size() == 1);
  CHECK(history[0].where.line == line);
  CHECK_THAT(history[0].where.file, ContainsSubstring("history_test.cpp"));
}

TEST_CASE_METHOD(machine, "the history can be read while a call is blocked") {
  two_ranks two;
  two.reduce_alone();
  auto sender = in_background([&] { two.comm.send(two.x, 1); });
  REQUIRE(support::eventually([&] { return two.comm.history().size() == 3; }));
  const auto states = [&] {
    std::string all;
    for (const auto& call : two.comm.history()) all += name_of(call.state) + std::string{" "};
    return all;
  };
  CHECK(states() == "completed enqueued issuing ");
  two.comm.abort();
  CHECK(sender.get().type == "aborted_error");
  CHECK_THROWS_AS(two.comm.close(), nc::aborted_error);
  CHECK(states() == "completed failed failed ");
}

TEST_CASE_METHOD(machine, "the ring keeps the latest calls, and an error quotes an older one") {
  two_ranks two;
  two.reduce_alone({"first.cpp", 1});
  for (int i = 0; i < 1500; ++i) two.reduce_alone();
  CHECK_THAT(ending_of([&] { two.comm.wait(brief); }).message,
             ContainsSubstring("all_reduce #2 (8 x float32, max) at first.cpp:1"));
  const nc::call_history history = two.comm.history();
  CHECK(history.size() == 1024);
  CHECK(history.front().number == 479);
  CHECK(history.back().number == 1502);
}

TEST_CASE_METHOD(machine, "both JSON forms parse, and hold all that version 1 did") {
  if (!support::has_program("python3")) SKIP("needs python3 for its JSON parser");
  const support::scratch_folder folder;
  const auto write = [&](const std::string& name, const nc::call_history& history) {
    support::write_file(folder.path() + "/" + name + ".json", history.to_json());
    support::write_file(folder.path() + "/" + name + ".trace", history.to_trace());
  };
  write("failed", history_of_a_failed_run());
  write("empty", lone_rank(2).history());
  const support::outcome checked =
      support::run({"python3", SOURCE_FOLDER "/check_history.py", folder.path()});
  INFO(checked.report());
  CHECK(checked.ok());
}

TEST_CASE_METHOD(machine, "a tracer is told of each call or group, around NCCL's call") {
  traced.clear();
  nc::options options = patient();
  options.tracer.begin = [](const nc::call_record& call, void*) noexcept {
    traced.push_back(name_of(call.kind) + std::to_string(sim::calls("ncclAllReduce")));
  };
  options.tracer.context = &traced;
  options.tracer.end = [](const nc::call_record& call, void* log) noexcept {
    static_cast<decltype(traced)*>(log)->push_back(std::string{"end "} + name_of(call.kind) +
                                                   std::to_string(sim::calls("ncclAllReduce")));
  };
  two_ranks two{options};
  sim::fail("ncclBroadcast", ncclInternalError);
  CHECK_THROWS_AS(two.comm.broadcast(two.x, 0), nc::nccl_error);
  CHECK(traced ==
        std::vector<std::string>{"all_reduce0", "end all_reduce2", "broadcast2", "end broadcast2"});
}

TEST_CASE_METHOD(machine, "NVTX ranges are opt-in, and named as errors name the call") {
#if __has_include(<nvtx3/nvToolsExt.h>)
  // This is how a profiler that is linked into a program attaches itself.
  InitializeInjectionNvtx2_fnptr = [](NvtxGetExportTableFunc_t get_table) {
    const auto* callbacks =
        static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
    NvtxFunctionTable table = nullptr;
    unsigned size = 0;
    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
    int (*const push)(const char*) = [](const char* name) { return traced.emplace_back(name), 0; };
    int (*const pop)() = [] { return traced.emplace_back("pop"), 0; };
    using untyped = void (*)();
    *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<untyped>(push);
    *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<untyped>(pop);
    return 1;
  };
  traced.clear();
  lone_rank().barrier();
  CHECK(traced.empty());
  nc::options options = patient();
  options.tracer = nc::nvtx_tracer();
  lone_rank(0, options).barrier({}, {"train.cpp", 7});
  CHECK(traced == std::vector<std::string>{"barrier #1 at train.cpp:7", "pop"});
#else
  SKIP("the NVTX 3 headers are not installed");
#endif
}

}  // namespace runtime_test
