// A program for which NCCL is optional. It says how far it came.

#include <cstdio>
#include <ncclpp/ncclpp.hpp>

namespace nc = ncclpp;
using api = nc::loaded_api;

int main() {
  const nc::device gpu{1};
  const nc::basic_stream<api> stream{gpu};
  nc::device_buffer<int, api> x(gpu, {20, 22});
  nc::device_buffer<int, api> y(gpu, 2);
  std::printf("CUDA gives %d\n", x.to_host(stream)[0]);

  const auto attempt = [](const char* what, auto body) {
    try {
      body();
    } catch (const nc::unsupported_error& error) {
      std::printf("no %s: %s\n", what, error.what());
    }
  };
  attempt("memory", [&] { (void)nc::device_buffer<int, api>(gpu, 1, nc::memory_kind::nccl); });
  attempt("group", [] { nc::group<api>([] {}); });
  attempt("id", [] { (void)nc::unique_id::generate<api>(); });
  attempt("team", [&] {
    const nc::basic_team<api> team{{gpu}};
    nc::group<api>([&] { team[0].all_to_all(x, y); });
    team[0].all_reduce(y, nc::premul_sum{2});
    std::printf("NCCL gives %d\n", y.to_host(team[0].stream())[1]);
  });
}
