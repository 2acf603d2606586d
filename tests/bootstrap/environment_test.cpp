#include "variables.hpp"

#include <ncclpp/detail/bootstrap/launcher_detector.hpp>
#include <ncclpp/job.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

namespace nc = ncclpp;
namespace nd = ncclpp::detail;
using variables::with;

namespace {

const variables::table hand_set = {{"RANK", "5"},
                                   {"WORLD_SIZE", "8"},
                                   {"LOCAL_RANK", "1"},
                                   {"MASTER_ADDR", "node7"},
                                   {"MASTER_PORT", "29500"}};
const variables::table torchrun_set = with(hand_set, {{"LOCAL_WORLD_SIZE", "4"},
                                                      {"TORCHELASTIC_RUN_ID", "none"},
                                                      {"TORCHELASTIC_RESTART_COUNT", "0"},
                                                      {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
const variables::table open_mpi_set = {{"OMPI_COMM_WORLD_RANK", "2"},
                                       {"OMPI_COMM_WORLD_SIZE", "3"},
                                       {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                                       {"PMIX_NAMESPACE", "prterun-node7-4711@1"}};
const variables::table hydra_set = {
    {"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "3"}, {"MPI_LOCALNRANKS", "4"}};
const variables::table slurm_set = {
    {"SLURM_JOB_ID", "77"},        {"SLURM_STEP_ID", "0"},
    {"SLURM_PROCID", "6"},         {"SLURM_LOCALID", "0"},
    {"SLURM_NTASKS", "64"},        {"SLURM_STEP_NUM_TASKS", "12"},
    {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_STEP_NODELIST", "gpu[09-10]"}};

nd::job_plan plan_under(const variables::table& values) {
  variables::replace(values);
  const nc::job job = nc::job::from_environment();
  return *nd::access::state(job);
}

// "Slurm 6/12 local 0 at gpu09:0"
std::string job_under(const variables::table& values) {
  const nd::job_plan plan = plan_under(values);
  return nd::text(plan.launcher, ' ', plan.place.rank, '/', plan.place.size, " local ",
                  plan.place.local_rank,
                  plan.one_host ? "" : nd::text(" at ", plan.address.host, ':', plan.address.port));
}

bool same_job(const variables::table& base, const variables::table& changes) {
  return plan_under(base).ticket.token == plan_under(with(base, changes)).ticket.token;
}

void check_refused(const variables::table& values, const std::string& words) {
  CHECK_THROWS_MATCHES(plan_under(values), nc::rendezvous_error,
                       Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(words)));
}

}  // namespace

TEST_CASE("each launcher's variables give a job") {
  CHECK(job_under({}) == "none 0/1 local 0");
  CHECK(job_under({{"RANK", "0"}, {"WORLD_SIZE", "1"}}) == "environment 0/1 local 0");
  CHECK(job_under(hand_set) == "environment 5/8 local 1 at node7:29500");
  CHECK(job_under(torchrun_set) == "torchrun 5/8 local 1 at node7:0");
  CHECK(job_under(open_mpi_set) == "Open MPI 2/3 local 2");
  CHECK(job_under(hydra_set) == "Hydra 3/4 local 3");
  CHECK(job_under(slurm_set) == "Slurm 6/12 local 0 at gpu09:0");
  CHECK(job_under(with(slurm_set, {{"NCCLPP_ADDR", "gpu09-ib:7000"}})) ==
        "Slurm 6/12 local 0 at gpu09-ib:7000");
}

TEST_CASE("nested launchers give every value from the innermost") {
  variables::table all = slurm_set;
  for (const variables::table& inner : {hydra_set, open_mpi_set, torchrun_set}) {
    all = with(all, inner);
    CHECK(job_under(all) == job_under(inner));
  }
  check_refused(with(all, {{"LOCAL_RANK", ""}}), "LOCAL_RANK is not set");

  // srun --mpi=pmi2, and a job script that exports a few variables for PyTorch.
  CHECK(job_under(with(slurm_set, {{"PMI_RANK", "6"}, {"PMI_SIZE", "12"}})) ==
        job_under(slurm_set));
  CHECK(job_under(with(slurm_set, {{"WORLD_SIZE", "64"}, {"MASTER_ADDR", "elsewhere"}})) ==
        job_under(slurm_set));
}

TEST_CASE("a Slurm batch script or interactive shell is not a step") {
  for (const char* step : {"", "4294967290", "4294967291", "-5"}) {
    CHECK(job_under(with(slurm_set, {{"SLURM_STEP_ID", step}})) == "none 0/1 local 0");
  }
}

TEST_CASE("Slurm's compressed node lists give their first node") {
  CHECK(nd::first_slurm_node("node7") == "node7");
  CHECK(nd::first_slurm_node("a,b[1-2]") == "a");
  CHECK(nd::first_slurm_node("gpu-[007,009-012],login") == "gpu-007");
  CHECK(nd::first_slurm_node("r[2-3]n[1-8]-ib.example") == "r2n1-ib.example");
  for (const char* broken : {"", ",a", "gpu[", "gpu[]", "gpu[1-2", "gpu[a-b]", "gpu]"}) {
    CHECK_FALSE(nd::first_slurm_node(broken));
  }
}

TEST_CASE("mpirun on several hosts needs an address") {
  const auto open_mpi = with(open_mpi_set, {{"OMPI_COMM_WORLD_SIZE", "6"}});
  check_refused(open_mpi, "-x NCCLPP_ADDR");
  CHECK(job_under(with(open_mpi, {{"NCCLPP_ADDR", "node7"}})) == "Open MPI 2/6 local 2 at node7:0");
  CHECK(job_under(with(open_mpi, {{"MASTER_ADDR", "node8"}})) == "Open MPI 2/6 local 2 at node8:0");

  const auto hydra = with(hydra_set, {{"PMI_SIZE", "8"}});
  check_refused(hydra, "-genv NCCLPP_ADDR");
  check_refused(with(hydra, {{"NCCLPP_ADDR", "node7"}}), "NCCLPP_JOB_ID");
  CHECK(job_under(with(hydra, {{"NCCLPP_ADDR", "node7:7000"}})) ==
        "Hydra 3/8 local 3 at node7:7000");
}

TEST_CASE("jobs that must not mix have different names") {
  CHECK_FALSE(same_job(hand_set, {{"MASTER_PORT", "29501"}}));
  CHECK_FALSE(same_job(hand_set, {{"NCCLPP_JOB_ID", "second"}}));
  CHECK_FALSE(same_job(torchrun_set, {{"MASTER_PORT", "29501"}}));
  CHECK_FALSE(same_job(torchrun_set, {{"TORCHELASTIC_RUN_ID", "second"}}));
  CHECK_FALSE(same_job(with(torchrun_set, {{"LOCAL_WORLD_SIZE", "8"}}),
                       {{"TORCHELASTIC_RESTART_COUNT", "1"}}));
  CHECK_FALSE(same_job(open_mpi_set, {{"PMIX_NAMESPACE", "prterun-node7-4712@1"}}));
  CHECK_FALSE(same_job(slurm_set, {{"SLURM_STEP_ID", "1"}}));
  CHECK_FALSE(same_job(slurm_set, {{"SLURM_RESTART_COUNT", "1"}}));

  // What can differ between the hosts of one job.
  CHECK(same_job(torchrun_set, {{"TORCHELASTIC_RESTART_COUNT", "1"}}));
  CHECK(same_job(hand_set, {{"MASTER_ADDR", "10.0.0.7"}}));
}

TEST_CASE("values are read as people write them") {
  variables::table untidy;
  for (const auto& [name, value] : hand_set) untidy[name] = " \t" + value + " \r";
  CHECK(job_under(untidy) == job_under(hand_set));
  CHECK(same_job(hand_set, untidy));
  CHECK(job_under(with(hand_set, {{"RANK", "+005"}})) == job_under(hand_set));

  const variables::table spellings = {{"10.0.0.7", " at 10.0.0.7:29500"},
                                      {"Node-7.example.org.", " at Node-7.example.org.:29500"},
                                      {"node7:29500", " at node7:29500"},
                                      {"tcp://node7:29500", " at node7:29500"},
                                      {"fd00::7", " at fd00::7:29500"},
                                      {"[fd00::7]", " at fd00::7:29500"},
                                      {"[fd00::7]:29500", " at fd00::7:29500"},
                                      {"LocalHost", ""},
                                      {"127.0.0.1", ""},
                                      {"::1", ""},
                                      {"::ffff:127.0.0.1", ""}};
  for (const auto& [spelling, meaning] : spellings) {
    CHECK(job_under(with(hand_set, {{"MASTER_ADDR", spelling}})) ==
          "environment 5/8 local 1" + meaning);
  }
}

TEST_CASE("a missing, malformed or contradictory variable is named") {
  for (const auto& entry : hand_set) {
    check_refused(with(hand_set, {{entry.first, ""}}), ": " + entry.first + " is not set");
  }
  const std::multimap<std::string, std::string> malformed = {{"RANK", "-1"},
                                                             {"RANK", "1.0"},
                                                             {"RANK", "1 2"},
                                                             {"RANK", "$SLURM_PROCID"},
                                                             {"WORLD_SIZE", "0"},
                                                             {"WORLD_SIZE", "65537"},
                                                             {"WORLD_SIZE", "99999999999999999999"},
                                                             {"MASTER_PORT", "0"},
                                                             {"MASTER_PORT", "65536"},
                                                             {"MASTER_ADDR", "node7 node8"},
                                                             {"MASTER_ADDR", "gpu[1-2]"},
                                                             {"MASTER_ADDR", "10.0.7"},
                                                             {"MASTER_ADDR", "[fd00::7"},
                                                             {"MASTER_ADDR", "node7:"}};
  for (const auto& [name, value] : malformed) {
    check_refused(with(hand_set, {{name, value}}), nd::text(name, " is \"", value, '"'));
  }
  check_refused(with(hand_set, {{"RANK", "8"}}), "RANK is 8, which contradicts WORLD_SIZE=8");
  check_refused(with(torchrun_set, {{"LOCAL_RANK", "4"}}), "contradicts LOCAL_WORLD_SIZE=4");
  check_refused(with(torchrun_set, {{"LOCAL_WORLD_SIZE", "9"}}), "contradicts WORLD_SIZE=8");
  check_refused(with(hand_set, {{"MASTER_ADDR", "node7:1"}}), "contradicts MASTER_PORT=29500");
  check_refused(with(slurm_set, {{"SLURM_STEP_NODELIST", "gpu[09"}}), "SLURM_STEP_NODELIST");
}

TEST_CASE("a program's own bootstrap is checked") {
  CHECK_THROWS_AS(nc::job::from_address({0, 2}, "node7"), nc::usage_error);
  CHECK_THROWS_AS(nc::job::from_address({2, 2}, "node7:1"), nc::rank_error);
  CHECK_THROWS_AS(nc::job::from_file({0, 0}, "job"), nc::size_error);
  CHECK_THROWS_AS(nc::job::from_file({0, 2, 1, 1}, "job"), nc::rank_error);
  CHECK_THROWS_AS(nc::job::from_file({0, 2}, ""), nc::usage_error);
  CHECK_THROWS_AS(nc::job::from_broadcast({0, 2}, {}), nc::usage_error);
  CHECK_THROWS_AS(nc::job::from_broadcast({1, 2}, [](void*, std::size_t) {}), nc::rendezvous_error);
}

TEST_CASE("NCCL_SOCKET_IFNAME selects interfaces as it does for NCCL") {
  for (const char* filter : {"", "eth", "ib,eth", "=eth0", "^docker,lo", "^=eth"}) {
    CHECK(nd::interface_selected("eth0", filter));
  }
  for (const char* filter : {"ib", "=eth", "^eth", "^=lo,eth0", "ib,"}) {
    CHECK_FALSE(nd::interface_selected("eth0", filter));
  }
}
