#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "made_up_node.hpp"

using Catch::Matchers::ContainsSubstring;

TEST_CASE("outside text stays text") {
  struct sample {
    std::string raw, terminal, json;
  };
  for (const auto& [raw, terminal, json] : std::vector<sample>{
           {"a\"b\\", "a\"b\\", R"("a\"b\\")"},
           {"\x1b[2J\r\n\x7f", R"(\x1b[2J\x0d\x0a\x7f)", R"("\u001b[2J\u000d\u000a\u007f")"},
           {{"\0", 1}, R"(\x00)", R"("\u0000")"},
           {"caf\xc3\xa9", "caf\xc3\xa9", "\"caf\\u00e9\""},
           {"\xf0\x9f\x98\x80", "\xf0\x9f\x98\x80", "\"\\ud83d\\ude00\""},
           {"\xc2\x9b", R"(\xc2\x9b)", "\"\\u009b\""},          // a one-character escape
           {"\xe2\x80\xa8", R"(\xe2\x80\xa8)", "\"\\u2028\""},  // a line separator
           {"\xe2\x82", R"(\xe2\x82)", "\"\\ufffd\\ufffd\""},   // cut off
           {"\xc0\x9b", R"(\xc0\x9b)", "\"\\ufffd\\ufffd\""},   // overlong
           {"\xed\xa0\x80", R"(\xed\xa0\x80)", "\"\\ufffd\\ufffd\\ufffd\""},  // a surrogate
       }) {
    CHECK(health::detail::printable(raw) == terminal);
    CHECK(health::detail::json_string(raw) == json);
  }
}

TEST_CASE("no field of a report can steer the terminal") {
  const std::string hostile = "{}\x1b]0;x\a\nHEALTHY";
  health::report node;
  node.host.name = node.software.nccl_path = node.software.kernel_module = node.all_reduce.detail =
      hostile;
  node.software.cuda.result = health::outcome::passed;
  node.software.cuda_driver = 13000;
  node.host.variables["NCCL_ALGO"] = hostile;
  node.gpus.emplace_back().name = hostile;
  node.processes.push_back({7, hostile, 'D', 0, {"/dev/nvidia0"}, true, hostile});
  node.findings = diagnose(node);
  for (const std::string& output : {to_text(node), to_json(node)}) {
    CHECK(output.find_first_of("\x1b\a") == std::string::npos);
    CHECK_THAT(output, !ContainsSubstring("\nHEALTHY") && ContainsSubstring("HEALTHY"));
  }
  CHECK_THAT(to_text(node, {80, true}), ContainsSubstring("\x1b[1;33mWARNINGS\x1b[0m"));
}

TEST_CASE("each figure in the table says where it came from") {
  health::report node;
  health::gpu_info& gpu = node.gpus.emplace_back();
  gpu.attributes = {17, 0, 100, 1000000, 1000000, 4000};
  gpu.limits = limits_of(gpu.attributes);
  gpu.limits.link_bandwidth = health::given(900e9);
  gpu.copy_bandwidth = {400e9, health::source::measured};
  CHECK_THAT(to_text(node),
             ContainsSubstring("memory 1000 GB/s (estimated), link 900 GB/s (given)") &&
                 ContainsSubstring("400 measured"));
  CHECK(diagnose(node).empty());  // an estimate is no ground for calling it slow
  gpu.limits.memory_bandwidth.origin = health::source::derived;
  CHECK(diagnose(node).at(0).code == "gpu_slow");
}

TEST_CASE("a fit node's report points to NCCL's RAS, where that is there and on") {
  health::report node;
  const auto text_with = [&](int nccl) {
    node.software.nccl_library = nccl;
    return to_text(node, {200, false});
  };
  CHECK_THAT(text_with(22304), !ContainsSubstring("ncclras"));
  CHECK_THAT(text_with(22403), ContainsSubstring("ncclras") && !ContainsSubstring("ncclras -D"));
  CHECK_THAT(text_with(23007), !ContainsSubstring("ncclras -D"));
  CHECK_THAT(text_with(23102), ContainsSubstring("ncclras -D"));
  node.host.variables["NCCL_RAS_ENABLE"] = "0";
  CHECK_THAT(text_with(23102), !ContainsSubstring("ncclras"));
}

TEST_CASE("a failed transfer points to NCCL's diagnostics, from the release that has them") {
  health::report node;
  node.gpus.resize(2);
  SECTION("an all-reduce") {
    node.all_reduce.result = health::outcome::corrupt;
    node.all_reduce_gpus = {0, 1};
  }
  SECTION("a peer copy") {
    health::link_info& link = node.links.emplace_back();
    link.from = 0;
    link.to = 1;
    link.peer_access = true;
    link.copy.result = health::outcome::corrupt;
  }
  node.software.nccl_library = 23007;
  CHECK_THAT(diagnose(node).at(0).advice, !ContainsSubstring("NCCL_RUN_DIAGNOSTICS"));
  node.software.nccl_library = 23102;
  CHECK_THAT(diagnose(node).at(0).advice, ContainsSubstring("NCCL_RUN_DIAGNOSTICS=1"));
}
