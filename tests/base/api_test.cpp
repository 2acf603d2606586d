#include <ncclpp/api.hpp>
#include <support/support.hpp>

#include "expect.hpp"

TEST_CASE_METHOD(expect::clean_machine<>, "the NCCL in use is asked for its version") {
  sim::set_nccl_version(21903);
  CHECK(nc::nccl_version() == 21903);
  sim::set_nccl_version(21805);
  CHECK_ERROR(nc::unsupported_error, "needs NCCL 2.19.0 or later, and found 2.18.5",
              nc::nccl_version());
  sim::fail("ncclGetVersion", ncclSystemError);
  CHECK_ERROR(nc::nccl_error, "ncclGetVersion failed with NCCL error 2", nc::nccl_version());
}

TEST_CASE_METHOD(expect::clean_machine<>, "loaded_api takes the NCCL that the process has") {
  CHECK(nc::nccl_version<nc::loaded_api>() == nc::nccl_version());
  CHECK_THAT(nc::loaded_api::path(), Catch::Matchers::ContainsSubstring("ncclpp_sim"));
  sim::fail("ncclGetVersion", ncclSystemError);
  CHECK_ERROR(nc::nccl_error, ncclGetErrorString(ncclSystemError),
              nc::nccl_version<nc::loaded_api>());
}

// The library is chosen once in a process.
NCCLPP_RANK_PROGRAM(load_nccl) {
  CHECK_ERROR(nc::unsupported_error, self.argument(), nc::nccl_version<nc::loaded_api>());
  CHECK(nc::loaded_api::ncclGroupStart() == ncclInvalidUsage);
}

TEST_CASE("loaded_api says what is wrong with the file that it was told to load") {
  support::launch_options options;
  options.env["NCCLPP_NCCL_LIBRARY"] = "/nowhere/libnccl.so.2";
  options.argument = "none could be loaded (/nowhere/libnccl.so.2";
  support::require_ranks("load_nccl", 1, options);

  options.env["NCCLPP_NCCL_LIBRARY"] = "libm.so.6";
  options.argument = "the library that was loaded lacks ncclGetVersion";
  support::require_ranks("load_nccl", 1, options);
}
