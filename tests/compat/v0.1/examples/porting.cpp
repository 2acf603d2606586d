// One all-reduce, from raw NCCL to ncclpp in three steps. Each step is a program that works.

#include <ncclpp/ncclpp.hpp>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace nc = ncclpp;

namespace {

constexpr std::size_t count = 1024;

void must(int code) {
  if (code != 0) std::abort();
}

// What the program had before the port: one rank, a stream, and memory that holds ones.
struct raw_program {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  float* data = nullptr;

  raw_program() {
    ncclUniqueId id;
    must(ncclGetUniqueId(&id));
    must(ncclCommInitRank(&comm, 1, id, 0));
    must(cudaStreamCreate(&stream));
    must(cudaMalloc(reinterpret_cast<void**>(&data), count * sizeof(float)));
    const std::vector<float> ones(count, 1);
    must(cudaMemcpy(data, ones.data(), count * sizeof(float), cudaMemcpyHostToDevice));
  }

  // Returns the data.
  [[nodiscard]] std::vector<float> finish() const {
    std::vector<float> host(count);
    must(cudaMemcpy(host.data(), data, count * sizeof(float), cudaMemcpyDeviceToHost));
    must(cudaFree(data));
    must(cudaStreamDestroy(stream));
    return host;
  }
};

std::vector<float> raw() {
  const raw_program p;
  must(ncclAllReduce(p.data, p.data, count, ncclFloat, ncclSum, p.comm, p.stream));
  must(cudaStreamSynchronize(p.stream));
  must(ncclCommDestroy(p.comm));
  return p.finish();
}

// Step 1: one call changes. Its arguments are checked, and an error is an exception.
std::vector<float> borrowed() {
  const raw_program p;
  const nc::communicator_ref comm{p.comm};
  comm.all_reduce(nc::device_span<float>{p.data, count}, nc::sum, p.stream);
  must(cudaStreamSynchronize(p.stream));
  must(ncclCommDestroy(p.comm));
  return p.finish();
}

// Step 2: ncclpp owns the handle, so nothing hangs. Raw calls still work beside it.
std::vector<float> adopted() {
  const raw_program p;
  const nc::communicator comm = nc::communicator::adopt(p.comm);
  comm.all_reduce(nc::device_span<float>{p.data, count}, nc::sum, p.stream);
  must(ncclBcast(p.data, count, ncclFloat, 0, comm.native(), p.stream));
  comm.wait(p.stream);
  return p.finish();
}

// Step 3: ncclpp connects, under any launcher, and a failure names the rank at fault.
std::vector<float> ported() {
  const nc::communicator comm = nc::connect(nc::job::from_environment());
  nc::device_buffer<float> data(comm.device(), std::vector<float>(count, 1));
  comm.all_reduce(data, nc::avg);
  return data.to_host(comm.stream());
}

}  // namespace

int main() try {
  const std::vector<float> expected = raw();
  const bool same = borrowed() == expected && adopted() == expected && ported() == expected;
  std::puts(same ? "every step gives what raw NCCL gives" : "a step gives another result");
  return same ? 0 : 1;
} catch (const nc::error& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
