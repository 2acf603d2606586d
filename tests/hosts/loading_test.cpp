// Machines whose NCCL is missing, or older than the header.

#include <dlfcn.h>

#include <collectives/rig.hpp>
#include <support/support.hpp>

namespace {

using Catch::Matchers::ContainsSubstring;

/// Binding every symbol at the start finds a missing one even if it is never called.
support::environment with_oldest_nccl() {
  const char* const others = std::getenv("LD_LIBRARY_PATH");
  return {{"LD_LIBRARY_PATH", OLDEST_NCCL_FOLDER + (others ? ':' + std::string{others} : "")},
          {"LD_BIND_NOW", "1"},
          {"NCCLPP_SIM_NCCL_VERSION", "21903"}};
}

}  // namespace

TEST_CASE("with loaded_api a program runs without NCCL until it asks for it") {
  // This machine may have a real one. The loader stops at the first file of the name.
  const support::scratch_folder folder;
  support::write_file(folder.path() + "/libnccl.so.2", "");
  const char* const others = std::getenv("LD_LIBRARY_PATH");
  const support::outcome result =
      support::run({LOADING_PROGRAM_WITHOUT_NCCL},
                   {{"LD_LIBRARY_PATH", folder.path() + (others ? ':' + std::string{others} : "")},
                    {"NCCLPP_NCCL_LIBRARY", std::nullopt}});
  INFO(result.report());
  CHECK(result.ok());
  for (const char* text : {"CUDA gives 20", "no memory: ", "no group: ", "no id: ", "no team: ",
                           "none could be loaded", "set NCCLPP_NCCL_LIBRARY"}) {
    CHECK_THAT(result.output, ContainsSubstring(text));
  }
}

TEST_CASE("with loaded_api the same program uses an NCCL, new or old") {
  for (const support::environment& changes : {support::environment{}, with_oldest_nccl()}) {
    const support::outcome result = support::run({LOADING_PROGRAM}, changes);
    INFO(result.report());
    CHECK(result.ok());
    CHECK_THAT(result.output, ContainsSubstring("NCCL gives 44") && !ContainsSubstring("\nno "));
  }
}

NCCLPP_RANK_PROGRAM(on_oldest_nccl) {
  REQUIRE(dlsym(RTLD_DEFAULT, "ncclAlltoAll") == nullptr);
  REQUIRE(dlsym(RTLD_DEFAULT, "cudaStreamGetDevice") == nullptr);
  const nc::team team{{0, 1}, quiet()};
  floats x[] = {floats(nc::device{0}, {1, 2, 0, 0}), floats(nc::device{1}, {3, 4, 0, 0})};
  nc::group([&] {
    for (const nc::communicator& comm : team) {
      comm.all_to_all(x[comm.rank()].part(0, 2), x[comm.rank()].part(1, 2), comm.stream().native());
    }
  });
  CHECK(x[1].to_host(team[1].stream()) == std::vector<float>{3, 4, 2, 4});
  CHECK_ERROR(nc::unsupported_error, "found 2.19.3", team[0].shrink({1}));
}

TEST_CASE("a program built with a new header starts on an older library") {
  support::launch_options options;
  options.env = with_oldest_nccl();
  support::require_ranks("on_oldest_nccl", 1, options);
}
