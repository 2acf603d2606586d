// Jobs that fail, and what the doctor then makes of their dumps.

#include <csignal>
#include <thread>

#include "files.hpp"

namespace dump_tests {
namespace {

// Quotes, a line break, a terminal's escape and a byte that is not UTF-8.
constexpr const char* awkward_file = "a \"b\"\n\x1b[2J\xff.cpp";

nc::mesh two_by_two(const support::rank_context& self, const nc::options& settings = patient()) {
  return nc::mesh{join(self, settings), {{"dp", nc::rest}, {"tp", 2}}};
}

void step(nc::mesh& mesh) {
  mesh["tp"].barrier({}, {awkward_file, 20});
  mesh["tp"].wait();
  mesh["dp"].barrier({}, {"train.cpp", 21});
  mesh["dp"].wait();
}

/// `culprit` stays in its own code until the others have timed out.
void hang_in_a_step(support::rank_context& self, nc::mesh& mesh, int culprit) {
  if (mesh.world().rank() == culprit) {
    CHECK_THROWS_AS(await_failure(mesh.world()), nc::comm_error);
    return;
  }
  const auto until_stuck = [&] {
    for (;;) step(mesh);
  };
  // Only the culprit's neighbour has a short deadline, so that a slow machine blames nobody else.
  if (mesh.world().rank() == (culprit ^ 1)) {
    self.get("running" + std::to_string(culprit));
    mesh["tp"].set_timeout(500ms);
  }
  CHECK_THROWS_AS(until_stuck(), nc::comm_error);
}

void run_then_hang(support::rank_context& self, nc::mesh& mesh, int culprit) {
  for (int i = 0; i < 3; ++i) step(mesh);
  if (mesh.world().rank() == culprit) self.put("running" + std::to_string(culprit));
  hang_in_a_step(self, mesh, culprit);
}

support::launch_options job_dumping_to(const std::string& directory, std::string argument = {}) {
  support::launch_options launch = job_of(4, std::move(argument));
  launch.env["NCCLPP_DUMP_DIR"] = directory;
  return launch;
}

json worlds_in(const std::string& directory) {
  const support::outcome doctor = support::run({DOCTOR_SIM, "--dumps", directory, "--json"});
  INFO(doctor.report());
  REQUIRE(doctor.ok());
  return json::parse(doctor.output).at("worlds");
}

}  // namespace

NCCLPP_RANK_PROGRAM(hangs) {
  nc::mesh mesh = two_by_two(self);
  run_then_hang(self, mesh, 3);
  if (self.argument() != "twice") return;
  mesh["tp"].set_timeout(40s);
  mesh = nc::recover(std::move(mesh));
  run_then_hang(self, mesh, 1);
}

TEST_CASE("a hang in a mesh leaves a file for each process, and the doctor names the culprit") {
  const support::scratch_folder folder;
  support::require_ranks("hangs", 4, job_dumping_to(folder.path()));
  const std::vector<json> dumps = dumps_in(folder.path());
  REQUIRE(names_in(folder.path()).size() == 4);
  std::set<std::string> tp_ids;
  for (const json& dump : dumps) {
    const int rank = dump.at("world_rank");
    CHECK(text_of(dump.at("format")) + text_of(dump.at("version")) == "\"ncclpp-dump\"1");
    CHECK(text_of(dump.at("world_suspects")) == "[3]");
    CHECK(dump.at("communicators").size() == 3);
    const json tp = communicator_in(dump, "tp");
    tp_ids.insert(text_of(tp.at("id")) + text_of(tp.at("members")));
    CHECK(text_of(tp.at("members")) == (rank < 2 ? "[0,1]" : "[2,3]"));
    CHECK(text_of(communicator_in(dump, "dp").at("members")) == (rank % 2 ? "[1,3]" : "[0,2]"));
    CHECK(text_of(tp.at("world")) == text_of(communicator_in(dump, "world").at("id")));
    CHECK(tp.at("calls").at(0).at("file").get<std::string>() == "a \"b\"\n\x1b[2J\xef\xbf\xbd.cpp");
    if (rank == 2) CHECK(tp.at("waited_us").get<int>() > 0);
  }
  CHECK(tp_ids.size() == 2);

  const json world = worlds_in(folder.path()).at(0);
  CHECK(text_of(world.at("culprits")) == "[3]");
  CHECK(text_of(world.at("missing_ranks")) == "[]");
  CHECK(world.at("communicators").size() == 5);

  const std::string trace = folder.path() + "/trace.json";
  const support::outcome doctor = support::run(
      {DOCTOR_SIM, "--dumps", folder.path(), "--trace", trace}, {{"NCCLPP_SIM_DEVICES", "0"}});
  INFO(doctor.report());
  CHECK(doctor.ok());
  CHECK(doctor.printed(fmt::format("Culprit  rank 3 ({}, pid {})",
                                   dumps[3].at("host").get<std::string>(),
                                   dumps[3].at("pid").get<int>())));
  CHECK(doctor.printed("first differ in \"tp\""));
  CHECK(doctor.printed("- rank 2: barrier #4 at a \"b\"  [2J"));
  CHECK(doctor.printed("- rank 3: not made"));
  CHECK_FALSE(doctor.printed("\x1b"));
  std::map<std::string, int> events;
  const json joined = json::parse(support::read_file(trace));
  for (const json& event : joined.at("traceEvents")) ++events[event.at("name")];
  CHECK(events["process_name"] == 4);
  CHECK(events["thread_name"] == 12);
  CHECK(events["barrier"] >= 4 * 6 + 1);
  CHECK(worlds_in(folder.path()).size() == 1);  // The trace is not taken for evidence.
}

TEST_CASE("the failures before and after a recovery, and another job's, are kept apart") {
  const support::scratch_folder folder;
  support::require_ranks("hangs", 4, job_dumping_to(folder.path(), "twice"));
  support::require_ranks("hangs", 4, job_dumping_to(folder.path()));
  CHECK(names_in(folder.path()).size() == 12);
  std::string culprits;
  for (const json& world : worlds_in(folder.path())) {
    culprits += text_of(world.at("culprits"));
    CHECK(world.at("files").size() == 4);
  }
  CHECK(culprits == "[3][1][3]");
}

NCCLPP_RANK_PROGRAM(goes_wrong) {
  const std::string& how = self.argument();
  nc::options settings = patient();
  settings.time_calls = how != "slow host, untimed";
  nc::mesh mesh = two_by_two(self, settings);
  for (int i = 0; i < 4; ++i) {
    if (self.rank() == 1 && how == "slow GPU") {
      const auto work = [](void*) { std::this_thread::sleep_for(250ms); };
      REQUIRE(cudaLaunchHostFunc(mesh["tp"].stream().native(), work, nullptr) == cudaSuccess);
    } else if (self.rank() == 1 && how.rfind("slow host", 0) == 0) {
      std::this_thread::sleep_for(250ms);
    }
    step(mesh);
  }
  self.barrier();
  if (how == "mismatch") {
    nc::device_buffer<float> x{mesh.world().device(), 8};
    const auto mismatch = [&] {
      mesh.world().all_reduce(x, self.rank() == 2 ? nc::reduction{nc::max} : nc::sum);
      await_failure(mesh.world());
    };
    CHECK_THROWS_AS(mismatch(), nc::call_mismatch_error);
    return;
  }
  if (self.rank() == 2 && how == "killed") std::raise(SIGKILL);
  if (self.rank() == 2) mesh.abort();
  CHECK_THROWS_AS(await_failure(mesh.world()), nc::comm_error);
}

TEST_CASE("the doctor shows a mismatched call") {
  const support::scratch_folder folder;
  support::require_ranks("goes_wrong", 4, job_dumping_to(folder.path(), "mismatch"));
  const json world = worlds_in(folder.path()).at(0);
  INFO(text_of(world));
  // The verdict can come before the slower ranks have made the call, but not before two differ.
  const json sides = world.at("differences").at(0).at("sides");
  const std::size_t odd = text_of(sides.at(0).at("world_ranks")) == "[2]" ? 0 : 1;
  CHECK(text_of(sides.at(odd).at("world_ranks")) == "[2]");
  CHECK(text_of(sides.at(odd).at("call").at("reduction")) == "\"max\"");
  CHECK(text_of(sides.at(1 - odd).at("call").at("reduction")) == "\"sum\"");
}

TEST_CASE("a process that was killed is both the culprit and missing") {
  const support::scratch_folder folder;
  const auto ended = support::run_ranks("goes_wrong", 4, job_dumping_to(folder.path(), "killed"));
  INFO(ended.report());
  const json world = worlds_in(folder.path()).at(0);
  CHECK(text_of(world.at("culprits")) == "[2]");
  CHECK(text_of(world.at("missing_ranks")) == "[2]");
}

TEST_CASE("the slowest rank is the one that others wait for, not one that waits for it") {
  for (const std::string how : {"slow host", "slow GPU", "slow host, untimed"}) {
    const support::scratch_folder folder;
    support::require_ranks("goes_wrong", 4, job_dumping_to(folder.path(), how));
    const json world = worlds_in(folder.path()).at(0);
    INFO(how << '\n' << text_of(world));
    CHECK(text_of(world.at("culprits")) == "[2]");
    CHECK(text_of(world.at("slowest_rank")) == "1");
    CHECK(text_of(world.at("waiting_by")) ==
          (how == "slow host, untimed" ? "\"totals\"" : "\"collectives\""));
  }
}

}  // namespace dump_tests
