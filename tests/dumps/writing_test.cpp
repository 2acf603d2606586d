// What a failure writes, and that a bad directory costs nothing but a line in the log.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <ncclpp/sim.hpp>

#include "files.hpp"

namespace dump_tests {
namespace {

std::atomic<bool> server_is_back{false};

}  // namespace
}  // namespace dump_tests

/// Stands in for a network file system: a folder named "hangs" has lost its server, and one named
/// "slow" takes longer than a process takes to end.
extern "C" int mkdir(const char* path, mode_t mode) noexcept {
  const std::string_view name =
      std::string_view{path}.substr(std::string_view{path}.rfind('/') + 1);
  while (name == "hangs" && !dump_tests::server_is_back) usleep(10'000);
  if (name == "slow") usleep(300'000);
  return mkdirat(AT_FDCWD, path, mode);
}

namespace dump_tests {
namespace {

nc::options dumping_to(const std::string& directory) {
  nc::options settings = patient();
  settings.dump_directory = directory;
  return settings;
}

nc::communicator only_rank(const nc::options& settings) {
  return nc::communicator{nc::unique_id::generate(), 0, 1, nc::device{0}, settings};
}

/// Rank 0 makes a call that rank 1 does not.
void time_out(nc::team& team) {
  team[0].set_timeout(50ms);
  team[0].barrier({}, {"train.cpp", 12});
  team[0].wait();
}

/// Waits until the folder has that many dumps, and all of them hold `text`.
std::vector<json> await_dumps(const std::string& folder, std::size_t count,
                              const std::string& text = {}) {
  std::vector<json> dumps;
  REQUIRE(support::eventually([&] {
    dumps = dumps_in(folder);
    for (const json& each : dumps) {
      if (text_of(each).find(text) == std::string::npos) return false;
    }
    return dumps.size() == count;
  }));
  return dumps;
}

class captured_log {
 public:
  captured_log() {
    nc::set_log_handler([lines = lines_](std::string_view message) {
      const std::lock_guard lock{lines->mutex};
      lines->text.append(message).append("\n");
    });
  }
  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;
  ~captured_log() { nc::set_log_handler({}); }

  bool gets(const std::string& text) const {
    return support::eventually([&] {
      const std::lock_guard lock{lines_->mutex};
      return lines_->text.find(text) != std::string::npos;
    });
  }

 private:
  struct shared_lines {
    std::mutex mutex;
    std::string text;
  };
  std::shared_ptr<shared_lines> lines_ = std::make_shared<shared_lines>();
};

}  // namespace

NCCLPP_RANK_PROGRAM(ends_after_failure) {
  const std::string& how = self.argument();
  nc::options settings = patient();
  if (how == "exit_on_failure") settings.on_failure = nc::exit_on_failure;
  if (how == "exit in the handler") settings.on_failure = [](const nc::error&) { std::exit(70); };
  try {
    nc::team team{{0, 1}, settings};
    if (how == "unwind") throw std::runtime_error{"the data is corrupt"};
    CHECK_THROWS_AS(time_out(team), nc::timeout_error);
    if (how == "exit") std::exit(0);
  } catch (const std::runtime_error&) {
    // The team has been aborted.
  }
}

TEST_CASE("the dump is there however the program ends") {
  for (const std::string how :
       {"return", "unwind", "exit", "exit_on_failure", "exit in the handler"}) {
    const support::scratch_folder folder;
    const std::string directory = folder.path() + "/not/yet/slow";
    support::launch_options launch;
    launch.argument = how;
    launch.env["NCCLPP_DUMP_DIR"] = " " + directory + " \r\n";
    const support::outcome ended = support::run_ranks("ends_after_failure", 1, launch)[0];
    INFO(how << '\n' << ended.report());
    const bool in_handler = how == "exit_on_failure" || how == "exit in the handler";
    CHECK(ended.exit_code == (in_handler ? 70 : 0));
    REQUIRE(names_in(directory).size() == 1);
    const json dump = dumps_in(directory).at(0);
    CHECK_THAT(text_of(dump.at("failure")),
               ContainsSubstring(how == "unwind" ? "unwound" : "barrier #1"));
    CHECK(dump.at("communicators").size() == 2);
  }
}

TEST_CASE("a directory that hangs does not keep the process from ending") {
  for (const std::string how : {"return", "exit_on_failure"}) {
    const support::scratch_folder folder;
    support::launch_options launch;
    launch.argument = how;
    launch.env["NCCLPP_DUMP_DIR"] = folder.path() + "/hangs";
    const support::outcome ended = support::run_ranks("ends_after_failure", 1, launch)[0];
    INFO(how << '\n' << ended.report());
    CHECK(ended.exit_code == (how == "return" ? 0 : 70));
    if (how == "return") CHECK(ended.printed("/hangs\": it has not answered for 1 s"));
    CHECK(seconds_between(ended.started, ended.ended) < 9);
  }
}

TEST_CASE("a directory that hangs delays neither the exception nor the abort") {
  const support::scratch_folder folder;
  const captured_log log;
  server_is_back = false;
  nc::team team{{0, 1}, dumping_to(folder.path() + "/hangs")};
  CHECK_THROWS_AS(time_out(team), nc::timeout_error);
  CHECK(cudaStreamSynchronize(team[0].stream().native()) == cudaSuccess);
  CHECK_THROWS_AS(team.close(), nc::timeout_error);
  CHECK(log.gets("it has not answered"));

  // Nor does it hold up the dumps of other worlds, and its own is written if it comes back.
  only_rank(dumping_to(folder.path() + "/other")).abort();
  await_dumps(folder.path() + "/other", 1, "was aborted");
  CHECK(names_in(folder.path()) == std::set<std::string>{"other"});
  server_is_back = true;
  await_dumps(folder.path() + "/hangs", 1, "timed out");
}

TEST_CASE("a directory that cannot be made is logged, with its name as text") {
  const support::scratch_folder folder;
  const captured_log log;
  support::write_file(folder.path() + "/file", "");
  nc::team team{{0, 1}, dumping_to(folder.path() + "/file/%s\x1b[2J\n\xc2\x9b\xff")};
  CHECK_THROWS_AS(time_out(team), nc::timeout_error);
  CHECK(log.gets(R"(/file/%s\u001b[2J\u000a\u009b\ufffd": Not a directory)"));
  CHECK_THROWS_AS(only_rank(dumping_to({"a\0b", 3})), nc::usage_error);
}

TEST_CASE("a full disk is logged, and leaves the earlier dump whole") {
  const support::scratch_folder folder;
  const captured_log log;
  nc::communicator world = only_rank(dumping_to(folder.path()));
  world.split(0, 0).abort();
  const json first = await_dumps(folder.path(), 1).at(0);

  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
  const rlimit tiny{100, before.rlim_max};
  REQUIRE(setrlimit(RLIMIT_FSIZE, &tiny) == 0);
  world.abort();
  const bool logged = log.gets("File too large");
  REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);
  CHECK(logged);
  REQUIRE(names_in(folder.path()).size() == 1);
  CHECK(text_of(dumps_in(folder.path()).at(0)) == text_of(first));
}

TEST_CASE("a later failure adds to the dump, and the first stays in it") {
  const support::scratch_folder folder;
  nc::communicator world = only_rank(dumping_to(folder.path()));
  const auto child = [&](const char* name) {
    nc::communicator made = world.split(0, 0, patient());  // It has no directory of its own.
    made.barrier({}, {name, 1});
    made.wait();
    return made;
  };
  const nc::communicator healthy = child("healthy.cpp");
  child("first.cpp").abort({"first.cpp", 2});
  const json first = await_dumps(folder.path(), 1).at(0);
  CHECK(communicator_in(first, "world").at("failure").is_null());
  CHECK(communicator_in(first, healthy.name()).at("calls").size() == 1);

  healthy.barrier();
  child("second.cpp").abort({"second.cpp", 2});
  const json second = await_dumps(folder.path(), 1, "second.cpp:2").at(0);
  CHECK_THAT(text_of(second.at("failure")), ContainsSubstring("first.cpp:2"));
  CHECK(second.at("communicators").size() == 4);
  CHECK(text_of(communicator_in(second, "world/split2:0")) ==
        text_of(communicator_in(first, "world/split2:0")));
  CHECK(communicator_in(second, healthy.name()).at("calls").size() == 2);
}

TEST_CASE("a dump never takes the place of another file") {
  const support::scratch_folder folder;
  const nc::communicator world = only_rank(dumping_to(folder.path()));
  const std::string id = json::parse(world.history().to_json()).at("world");
  const std::string stem = folder.path() + "/ncclpp-" + id + "-rank0";
  support::write_file(stem + ".json", R"("another job's")");
  world.abort();
  REQUIRE(support::eventually([&] { return dumps_in(folder.path()).size() == 2; }));
  CHECK(support::read_file(stem + ".json") == R"("another job's")");
  CHECK_THAT(support::read_file(stem + "-2.json"), ContainsSubstring("was aborted"));
}

TEST_CASE("nothing is written without a failure, and a blank variable is no directory") {
  const support::scratch_folder folder;
  only_rank(dumping_to(folder.path() + "/unused")).close();
  CHECK(names_in(folder.path()).empty());
  REQUIRE(setenv("NCCLPP_DUMP_DIR", " \t", 1) == 0);
  CHECK(nc::options{}.dump_directory.empty());
  unsetenv("NCCLPP_DUMP_DIR");
}

NCCLPP_RANK_PROGRAM(refuses_a_joiner) {
  if (self.rank() == 1) {
    const auto with_other_axes = [&] {
      return nc::mesh{nc::join(self.get("invitation"), nc::device{1}, patient()), {{"tp", 2}}};
    };
    CHECK_THROWS_AS(with_other_axes(), nc::error);
    self.put("refused");
    return;
  }
  nc::mesh mesh{join(self), {{"dp", nc::rest}}};
  self.put("invitation", mesh.world().invite());
  REQUIRE(support::eventually([&] {
    mesh = nc::grow(std::move(mesh));
    return self.has("refused");
  }));
  mesh.close();
}

TEST_CASE("a joiner that is not admitted is no failure of the job, which writes nothing") {
  const support::scratch_folder folder;
  support::launch_options launch = job_of(1);
  launch.rank_env[0]["NCCLPP_DUMP_DIR"] = folder.path();
  support::require_ranks("refuses_a_joiner", 2, launch);
  CHECK(names_in(folder.path()).empty());
}

TEST_CASE("timed calls are slices that follow each other, and a group's begin together") {
  nc::options settings = patient();
  settings.time_calls = true;
  nc::team team{{0, 1}, settings};
  const nc::communicator& comm = team[0];
  const auto barrier = [&] { nc::group([&] { team[0].barrier(), team[1].barrier(); }); };
  ncclpp::sim::delay_collectives(20ms);
  barrier();
  nc::group([&] { barrier(), barrier(); });
  team.wait();
  ncclpp::sim::delay_collectives(0ms);
  const json events = json::parse(comm.history().to_trace()).at("traceEvents");
  REQUIRE(events.size() == 4);
  const auto number = [&](std::size_t i, const char* key) {
    return events[i].at(key).get<double>();
  };
  for (std::size_t i = 1; i < events.size(); ++i) {
    CHECK(text_of(events[i].at("ph")) == "\"X\"");
    CHECK(number(i, "dur") >= 15'000);
    CHECK(std::abs(number(i, "dur") * 1000 - events[i].at("args").at("gpu_time_ns").get<double>()) <
          1);
  }
  CHECK(number(2, "ts") >= number(1, "ts") + number(1, "dur"));
  CHECK(number(3, "ts") == number(2, "ts"));
}

}  // namespace dump_tests
