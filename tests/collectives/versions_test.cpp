// What an older NCCL or GPU lacks is built from other calls, or refused.

#include <catch2/generators/catch_generators.hpp>

#include "rig.hpp"

TEST_CASE_METHOD(machine, "each supported NCCL moves data with the calls that it has") {
  const int version = std::min(GENERATE(21903, 22105, 22203, 22703, 22803), NCCL_VERSION_CODE);
  CAPTURE(version);
  sim::set_nccl_version(version);
  nc::team team{{1, 2, 3}, quiet()};
  std::vector<std::vector<unsigned char>> found(3);
  team.run([&](const nc::communicator& comm) {
    const auto rank = static_cast<unsigned char>(comm.rank());
    nc::device_buffer<unsigned char> a(comm.device(), {rank, rank, rank});
    nc::device_buffer<unsigned char> b(comm.device(), 3);
    // An NCCL that does not know fp8 still moves it.
    const nc::any_span in{a.data(), 3, nc::datatype::float8_e4m3};
    const nc::any_span out{b.data(), 3, nc::datatype::float8_e4m3};
    comm.all_to_all(in, out);
    comm.scatter(out, in.subspan(0, 1), 1);
    comm.gather(in.subspan(0, 1), in, 0);
    comm.broadcast(in, 0);
    found[rank] = a.to_host(comm.stream());
  });
  CHECK(found == decltype(found)(3, {0, 1, 2}));
  CHECK((sim::calls("ncclSend") == 0) == (version >= 22800));
}

TEST_CASE_METHOD(machine, "what an older NCCL cannot do names both versions") {
  using error = nc::unsupported_error;
  sim::set_nccl_version(21903);
  const nc::team team{{1, 2}, quiet()};
  nc::device_buffer<__nv_fp8_e4m3> x(nc::device{1}, 4, nc::memory_kind::nccl);
  const std::string found = " or later, and found 2.19.3";
  CHECK_ERROR(error, "fp8 needs NCCL 2.24.0" + found, team[0].all_reduce(x, nc::sum));
  CHECK_ERROR(error, "shrink needs NCCL 2.27.0" + found, team[0].shrink({1}));
  CHECK_ERROR(error, "window needs NCCL 2.27.0" + found, team[0].register_window(x));
  check_usable(team);

  // NCCL would ignore the field.
  nc::options settings;
  settings.traffic_class = 1;
  CHECK_ERROR(error, "options::traffic_class needs NCCL 2.26.0" + found, nc::team({0}, settings));
  sim::set_nccl_version(21805);
  CHECK_ERROR(error, "needs NCCL 2.19.0 or later, and found 2.18.5", nc::team({0}));
}

TEST_CASE_METHOD(machine, "one rank cannot scale fp8") {
  if (nc::nccl_version() < 22400) SKIP("fp8 needs NCCL 2.24");
  const nc::team team{{1}, quiet()};
  nc::device_buffer<__nv_fp8_e4m3> x(nc::device{1}, 4);
  CHECK_ERROR(nc::unsupported_error, "needs two ranks or more",
              team[0].all_reduce(x, nc::premul_sum{__nv_fp8_e4m3{2.0F}}));
  check_usable(team);
}

TEST_CASE_METHOD(machine, "a GPU before Hopper cannot reduce fp8") {
  if (nc::nccl_version() < 22400) SKIP("fp8 needs NCCL 2.24");
  sim::set_device_attribute(1, cudaDevAttrComputeCapabilityMajor, 8);
  const nc::team team{{1}, quiet()};
  nc::device_buffer<__nv_fp8_e5m2> x(nc::device{1}, 4);
  CHECK_ERROR(nc::unsupported_error, "compute capability 9, and GPU 1 has 8",
              team[0].all_reduce(x, nc::max));
  check_usable(team);
}
