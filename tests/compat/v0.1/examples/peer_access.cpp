// Enables peer access between all GPUs after NCCL has, and passes a buffer round them.

#include <ncclpp/fmt.hpp>
#include <ncclpp/ncclpp.hpp>

#include <vector>

namespace nc = ncclpp;

int main() try {
  // NCCL enables peer access for itself at the first collective.
  nc::team team;
  nc::group([&] {
    for (auto& comm : team) comm.barrier();
  });
  team.wait();

  // To CUDA, doing it again is error 704. Here it is a value, and so is a pair that cannot.
  const nc::device_list gpus = nc::device_list::all();
  for (const nc::peer_link& link : nc::enable_peer_access(gpus)) fmt::print("{}\n", link);

  // A copy works either way; with peer access it does not go through the host.
  const std::vector<int> sent{1, 2, 3};
  nc::device_buffer<int> here(gpus[0], sent);
  for (const nc::device gpu : gpus) {
    const nc::stream stream{gpu};
    nc::device_buffer<int> next(gpu, here.size());
    nc::copy(here, next, stream);
    stream.synchronize();
    here = std::move(next);
  }
  const bool intact = here.to_host(nc::stream_ref::per_thread()) == sent;
  fmt::print("the buffer reached {} {}\n", here.device(), intact ? "intact" : "damaged");
  return intact && cudaGetLastError() == cudaSuccess ? 0 : 1;
} catch (const nc::error& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
