// with_config: what reaches NCCL, what is refused, and what the ranks say when they differ.

#include <catch2/generators/catch_generators.hpp>
#include <cstddef>

#include "../diagnosis/jobs.hpp"
#include "thread_ranks.hpp"

namespace runtime_test {
namespace call_config_test {

using Catch::Matchers::ContainsSubstring;
using nc::detail::nccl_call_config;

#if NCCL_VERSION_CODE >= 23200
static_assert(offsetof(nccl_call_config, min_ctas) == offsetof(ncclCollConfig_t, minCTAs) &&
              offsetof(nccl_call_config, max_ctas) == offsetof(ncclCollConfig_t, maxCTAs) &&
              offsetof(nccl_call_config, nvls_ctas) == offsetof(ncclCollConfig_t, nvlsCTAs) &&
              offsetof(nccl_call_config, algorithms) == offsetof(ncclCollConfig_t, algSelection) &&
              offsetof(nccl_call_config, cta_policy) == offsetof(ncclCollConfig_t, CTAPolicy) &&
              offsetof(nccl_call_config, launch_event) ==
                  offsetof(ncclCollConfig_t, launchCompletionEvent));
#endif

nc::call_config at_most(int ctas) {
  nc::call_config config;
  config.max_ctas = ctas;
  return config;
}

support::launch_options job_of(int size, const std::string& argument = {}) {
  support::launch_options options = verdict_tests::job_of(size, argument);
  options.time_limit = 60s;
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "23207";
  return options;
}

NCCLPP_RANK_PROGRAM(configures_every_collective) {
  nc::communicator comm = verdict_tests::join(self);
  const nc::device gpu = comm.device();
  const bool is_root = self.rank() == 1;
  const float first = is_root ? 10 : 1;
  const nc::device_buffer<float> in{gpu, floats{first, 2 * first}};
  nc::device_buffer<float> tensors[] = {{gpu, floats{first}}, {gpu, floats{first, first}}};
  nc::bucket both{comm};
  for (auto& each : tensors) both.add(each);
  nc::device_buffer<float> all{gpu, 4};

  // Makes one call, which writes that many elements.
  const auto result_of = [&](std::size_t count, const auto& call) {
    nc::fill_zero(all, comm.stream());
    nc::with_config(at_most(2), [&] { call(all.subspan(0, count)); });
    comm.wait();
    return all.subspan(0, count).to_host(comm.stream());
  };
  if (nc::nccl_version() < 23200) {
    CHECK_THROWS_AS(result_of(0, [&](auto) { comm.barrier(); }), nc::unsupported_error);
    CHECK(comm.history().empty());
    return;
  }
  const std::vector<std::size_t> counts{2, 0};
  const floats own_share{is_root ? 22.0F : 11.0F};
  CHECK(result_of(2, [&](auto out) { comm.all_reduce(in, out, nc::sum); }) == floats{11, 22});
  CHECK(result_of(2, [&](auto out) { comm.all_reduce(in, out, nc::premul_sum(2.0F)); }) ==
        floats{22, 44});
  CHECK(result_of(2, [&](auto out) { comm.reduce(in, out, nc::max, 1); }) ==
        (is_root ? floats{10, 20} : floats{0, 0}));
  CHECK(result_of(2, [&](auto out) { comm.broadcast(in, out, 1); }) == floats{10, 20});
  CHECK(result_of(4, [&](auto out) { comm.all_gather(in, out); }) == floats{1, 2, 10, 20});
  CHECK(result_of(1, [&](auto out) { comm.reduce_scatter(in, out, nc::sum); }) == own_share);
  CHECK(result_of(2, [&](auto out) { comm.all_to_all(in, out); }) ==
        (is_root ? floats{2, 20} : floats{1, 10}));
  CHECK(result_of(4, [&](auto out) { comm.gather(in, out, 1); }) ==
        (is_root ? floats{1, 2, 10, 20} : floats(4, 0)));
  CHECK(result_of(1, [&](auto out) { comm.scatter(in, out, 1); }) ==
        floats{is_root ? 20.0F : 10.0F});
  CHECK(result_of(2, [&](auto out) {
          comm.all_gather_v(in.subspan(0, is_root ? 0 : 2), out, counts);
        }) == floats{1, 2});
  (void)result_of(0, [&](auto out) {
    comm.barrier();
    comm.all_reduce(out, nc::sum);
    comm.all_reduce(both, nc::sum);
  });
  CHECK(tensors[1].to_host(comm.stream()) == floats{11, 11});

  nc::call_config ring;
  ring.algorithms = "RING";
  ring.profiler_tag = static_cast<std::uint64_t>(self.rank());
  const nc::graph replay = nc::capture(
      comm.stream(), [&] { nc::with_config(ring, [&] { comm.all_reduce(tensors[0], nc::sum); }); });
  for (int launch = 0; launch < 2; ++launch) replay.launch(comm.stream());
  comm.verify();
  CHECK(tensors[0].to_host(comm.stream()) == floats{44});
}

TEST_CASE("every collective takes a configuration, from NCCL 2.32 on", "[gpu]") {
  support::launch_options options = job_of(2);
  support::require_ranks("configures_every_collective", 2, options);
  if (!support::on_simulator()) return;
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "23007";
  support::require_ranks("configures_every_collective", 2, options);
}

/// Notes the configuration of each all-reduce and broadcast.
struct spying_api : nc::linked_api {
  static inline std::vector<std::string> seen;

  static void note(const void* given) {
    const auto& config = *static_cast<const nccl_call_config*>(given);
    std::string words = config.algorithms != nullptr ? config.algorithms : "any";
    for (const int value : {config.min_ctas, config.max_ctas, config.nvls_ctas,
                            config.cga_cluster_size, config.cta_policy, config.force_algorithms}) {
      words += value == NCCL_CONFIG_UNDEF_INT ? " -" : " " + std::to_string(value);
    }
    seen.push_back(words + " " + std::to_string(config.profiler_tag));
  }

  static ncclResult_t ncclAllReduceConfig(const void* in, void* out, std::size_t count,
                                          ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                          cudaStream_t stream, const void* config) {
    note(config);
    return linked_api::ncclAllReduceConfig(in, out, count, type, op, comm, stream, config);
  }

  static ncclResult_t ncclBroadcastConfig(const void* in, void* out, std::size_t count,
                                          ncclDataType_t type, int root, ncclComm_t comm,
                                          cudaStream_t stream, const void* config) {
    note(config);
    return linked_api::ncclBroadcastConfig(in, out, count, type, root, comm, stream, config);
  }
};

NCCLPP_RANK_PROGRAM(passes_configurations_on) {
  const nc::team owner{{0}, patient()};
  const nc::basic_communicator_ref<spying_api> comm{owner[0].native()};
  const nc::stream_ref stream = owner[0].stream();
  nc::device_buffer<float> x{comm.device(), 4};
  nc::device_buffer<int> y{comm.device(), 4};
  nc::bucket both{comm};
  both.add(x);
  both.add(y);
  const auto reduce = [&] { comm.all_reduce(x, nc::sum, stream); };
  using words = std::vector<std::string>;

  // The configurations are gone when this group ends.
  nc::group([&] {
    nc::with_config({1, 2, 3, 4, 1, "TREE,RING_LL,RING_SIMPLE", false, 7}, reduce);
    reduce();
    CHECK_THROWS_AS(nc::with_config(at_most(5), [&] { reduce(), comm.send(x, 0, stream); }),
                    nc::usage_error);
    nc::with_config(at_most(6), [&] { reduce(), comm.barrier(stream); });
  });
  const std::string six = "any - 6 - - - 1 0";
  CHECK(std::exchange(spying_api::seen, {}) ==
        words{"TREE,RING_LL,RING_SIMPLE 1 2 3 4 1 0 7", six, six});

  nc::group([&] { reduce(), reduce(); });
  CHECK(spying_api::seen.empty());
  nc::with_config(at_most(6), [&] { comm.all_reduce(both, nc::sum, stream); });
  CHECK(std::exchange(spying_api::seen, {}) == words{six, six});
  nc::with_config(at_most(6), [&] { comm.broadcast(both, 0, stream); });
  CHECK_FALSE(spying_api::seen.empty());
  comm.wait(stream);
}

TEST_CASE("a configuration reaches NCCL with its own calls, and with no others") {
  require_threads("passes_configurations_on", 23207);
}

NCCLPP_RANK_PROGRAM(configures_wrongly) {
  const nc::team team{{0}, patient()};
  const nc::communicator& comm = team[0];
  nc::device_buffer<float> x{comm.device(), 4};
  nc::device_buffer<float> y{comm.device(), 4};
  const auto reduce = [&] { comm.all_reduce(x, nc::sum); };
  const auto check_refused = [&](const nc::call_config& config, const auto& body,
                                 const std::string& why) {
    const ending result = ending_of([&] { nc::with_config(config, body); });
    CHECK(result.type == "usage_error");
    CHECK_THAT(result.message, ContainsSubstring(why));
  };
  check_refused(at_most(0), reduce, "max_ctas is 0");
  check_refused({3, 2}, reduce, "min_ctas is 3");
  check_refused({{}, {}, -1}, reduce, "nvls_ctas is -1");
  check_refused({{}, {}, {}, 9}, reduce, "cga_cluster_size is 9");
  check_refused({{}, {}, {}, {}, 4}, reduce, "cta_policy is 4");
  const std::vector<std::size_t> counts{4};
  const auto exchange = [&] { reduce(), comm.send_recv(x, 0, y, 0); };
  const auto uneven = [&] { comm.all_to_all_v(x, counts, y, counts); };
  const auto nested = [&] { nc::with_config(at_most(2), reduce); };
  check_refused({}, exchange, "no configuration for transfers");
  check_refused({}, uneven, "all_to_all_v");
  check_refused({}, nested, "inside two with_config");
  const auto empty = [&] { comm.all_reduce(x.subspan(0, 0), nc::sum); };
  const auto nested_and_empty = [&] { nc::with_config(at_most(2), empty); };
  check_refused({}, nested_and_empty, "inside two with_config");
  CHECK(comm.history().empty());
  nc::group([&] {
    nc::with_config({{}, {}, {}, 2}, reduce);
    check_refused({{}, {}, {}, 4}, reduce, "in the same group");
  });
  CHECK(comm.history().size() == 1);
  comm.wait();
}

TEST_CASE("a wrong configuration is a usage_error, and enqueues nothing") {
  require_threads("configures_wrongly", 23207);
}

// Rank 2 differs from the others in the field that the argument names.
NCCLPP_RANK_PROGRAM(differs_in_a_configuration) {
  const nc::communicator comm = verdict_tests::join(self);
  const std::string& field = self.argument();
  nc::device_buffer<float> x{comm.device(), 4};
  const auto reduce = [&] { comm.all_reduce(x, nc::sum); };
  nc::call_config config{1, 4, {}, {}, {}, "RING"};
  nc::with_config(config, reduce);
  comm.verify();
  self.barrier();
  const bool differs = self.rank() == 2;
  if (differs && field == "max_ctas") config.max_ctas = 8;
  if (differs && field == "cta_policy") config.cta_policy = 0;
  if (differs && field == "algorithms") config.algorithms = "TREE";
  verdict_tests::caught_error::record(self, std::to_string(self.rank()), [&] {
    differs&& field == "min_ctas" ? reduce() : nc::with_config(config, reduce);
    comm.verify();
    verdict_tests::await_failure(comm);
  });
}

TEST_CASE("ranks whose configurations differ are told the field") {
  const std::string field = GENERATE("max_ctas", "cta_policy", "algorithms", "min_ctas");
  support::ranks job{"differs_in_a_configuration", 3, job_of(3, field)};
  for (const char* rank : {"0", "1", "2"}) {
    const auto caught = verdict_tests::caught_error::fetch(job.mail(), rank);
    CAPTURE(field, rank, caught.what);
    CHECK(caught.type == "call_mismatch_error");
    CHECK(caught.suspects == "[2]");
    CHECK_THAT(caught.what, ContainsSubstring(field + " in the configuration of collective #2"));
    if (field != "max_ctas") continue;
    CHECK_THAT(caught.what, ContainsSubstring("all_reduce #2 (max_ctas = 8) at call_config_test") &&
                                ContainsSubstring("all_reduce #2 (max_ctas = 4)"));
  }
  CHECK(job.wait().ok());
}

}  // namespace call_config_test
}  // namespace runtime_test
