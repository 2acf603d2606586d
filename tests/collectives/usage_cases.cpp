// Calls as programs write them: typed buffers, streams and memory of every kind.

#include <chrono>
#include <complex>
#include <ncclpp/cuda/pinned_buffer.hpp>
#include <thread>

#include "cases.hpp"

template <>
struct ncclpp::datatype_traits<std::complex<float>>
    : represented_as<datatype::float32, 2, reducible::additive> {};

namespace cases {
namespace {

/// Seven bytes, of which NCCL knows nothing.
struct label {
  char text[7];
};

label label_of(int rank) { return {{'r', 'a', 'n', 'k', ' ', static_cast<char>('0' + rank), 0}}; }

}  // namespace

void sum_512_doubles(participant& self) {
  const nc::communicator& comm = self.comm;
  const int n = self.size;
  const auto all = [](double value) { return std::vector<double>(512, value); };
  const nc::device_buffer<double> x(self.device, all(self.rank + 1));
  nc::device_buffer<double> total(self.device, 512);
  nc::device_buffer<double> mean(self.device, all(self.rank + 1));
  nc::device_buffer<double> at_root(self.device, all(-1));
  nc::device_buffer<double> blocks(self.device, 512 * static_cast<std::size_t>(n));
  nc::device_buffer<double> from_left(self.device, 512);

  comm.all_reduce(x, total, nc::sum);
  comm.all_reduce(mean, nc::avg);
  comm.reduce(x, at_root, nc::sum, n - 1);
  comm.all_gather(x, blocks);
  comm.send_recv(x, (self.rank + 1) % n, from_left, (self.rank + n - 1) % n);
  comm.wait();

  const nc::stream_ref s = comm.stream();
  self.expect(total.to_host(s) == all(self.triangle()), "the sum is n(n+1)/2");
  self.expect(mean.to_host(s) == all((n + 1) / 2.0), "the average is (n+1)/2");
  self.expect(at_root.to_host(s) == all(self.rank == n - 1 ? self.triangle() : -1),
              "reduce writes on the root alone");
  for (int r = 0; r < n; ++r) {
    self.expect(blocks.part(r, n).to_host(s) == all(r + 1), "all_gather gives blocks 1 to n");
  }
  self.expect(from_left.to_host(s) == all(self.rank == 0 ? n : self.rank),
              "a ring gives r, and n on rank 0");
  self.expect(x.to_host(s) == all(self.rank + 1), "the input is unchanged");
}

void use_other_element_types(participant& self) {
  const nc::communicator& comm = self.comm;
  const nc::stream_ref s = comm.stream();
  const auto mine = static_cast<float>(self.rank + 1);
  const auto total = static_cast<float>(self.triangle());
  using complex = std::complex<float>;

  nc::device_buffer<complex> numbers(self.device, {complex{mine, -mine}, complex{1, 2 * mine}});
  nc::device_buffer<bool> any(self.device, {self.rank == 0, false, true});
  nc::device_buffer<bool> every(self.device, 3);
  comm.all_reduce(numbers, nc::sum);
  comm.all_reduce(any, every, nc::min);
  comm.all_reduce(any, nc::max);

  // Only the root has the buffers that only the root uses.
  const nc::device_buffer<label> own(self.device, {label_of(self.rank)});
  nc::device_buffer<label> back(self.device, 1);
  nc::device_buffer<label> first(self.device, 1);
  nc::device_buffer<label> labels;
  nc::device_buffer<complex> doubled;
  if (self.rank == 0) {
    labels = nc::device_buffer<label>(self.device, static_cast<std::size_t>(self.size));
    doubled = nc::device_buffer<complex>(self.device, 2);
    comm.gather(own, labels, 0);
    comm.scatter(labels, back, 0);
    comm.broadcast(own, first, 0);
    comm.reduce(numbers, doubled, nc::premul_sum{2.0F}, 0);
  } else {
    comm.gather(own, nc::no_buffer, 0);
    comm.scatter(labels, back, 0);
    comm.broadcast(nc::no_buffer, first, 0);
    comm.reduce(numbers, nc::no_buffer, nc::premul_sum{2.0F}, 0);
  }
  comm.wait();

  const auto n = static_cast<float>(self.size);
  const std::vector<complex> sums{{total, -total}, {n, 2 * total}};
  self.expect(numbers.to_host(s) == sums, "complex numbers add");
  self.expect(self.rank != 0 || doubled.to_host(s)[1] == 2 * n * sums[1], "complex numbers scale");
  self.expect(any.to_host(s) == std::vector<bool>{true, false, true}, "max is or");
  self.expect(every.to_host(s) == std::vector<bool>{self.size == 1, false, true}, "min is and");
  self.expect(back.to_host(s)[0].text == "rank " + std::to_string(self.rank),
              "scatter undoes gather");
  self.expect(first.to_host(s)[0].text == std::string{"rank 0"}, "broadcast moves a struct");
}

void reduce_host_values(participant& self) {
  const nc::communicator& comm = self.comm;
  self.expect(comm.all_reduce_value(self.rank + 1, nc::sum) == self.triangle(), "a sum of ints");
  self.expect(comm.all_reduce_value(-0.5 * self.rank, nc::min) == -0.5 * (self.size - 1),
              "the least double");
  self.expect(comm.all_reduce_value(self.rank == self.size - 1, nc::max), "any of the bools");
  const nc::stream other{self.device};
  self.expect(comm.all_reduce_value(std::complex<float>{1, -1}, nc::sum, other) ==
                  static_cast<float>(self.size) * std::complex<float>{1, -1},
              "a complex sum on another stream");
}

void meet_at_a_barrier(participant& self) {
  // All ranks are on one machine, and so share this clock.
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  self.comm.barrier();
  self.comm.wait();
  if (self.rank == self.size - 1) std::this_thread::sleep_for(std::chrono::milliseconds{100});
  const auto entered = now();
  self.comm.barrier();
  self.comm.wait();
  const auto left = now();
  self.expect(left >= self.comm.all_reduce_value(entered, nc::max),
              "no rank leaves a barrier before the last has entered");
}

void use_every_kind_of_stream(participant& self) {
  const nc::stream urgent{self.device, nc::stream_priority::high};
  cudaStream_t raw = nc::stream{self.device}.release();
  const nc::stream owner = nc::stream::adopt(raw, self.device);
  const std::pair<const char*, nc::stream_ref> streams[] = {
      {"the null stream", nc::stream_ref::null_stream()},
      {"a null handle", cudaStream_t{}},
      {"the per-thread stream", nc::stream_ref::per_thread()},
      {"a high-priority stream", urgent},
      {"a raw stream", raw}};
  for (const auto& [name, stream] : streams) {
    // Only stream order puts the copy before the collective.
    const nc::device_buffer<int> source(self.device, {self.rank + 1});
    nc::device_buffer<int> x(self.device, {0});
    nc::copy(source, x, stream);
    self.comm.all_reduce(x, nc::sum, stream);
    self.comm.wait();
    self.expect(x.to_host(self.comm.stream())[0] == self.triangle(),
                std::string{"wait() covers a call on "} + name);
  }
}

void use_every_kind_of_memory(participant& self) {
  const nc::stream_ref s = self.comm.stream();
  const std::vector<int> mine(5, self.rank + 1);
  const std::vector<int> sums(5, self.triangle());
  nc::device_buffer<int> from_nccl(self.device, mine, nc::memory_kind::nccl);
  nc::device_buffer<int> pooled(s, 5);
  nc::pinned_buffer<int> pinned(self.device, 5);
  void* address = nullptr;
  self.expect(cudaMallocManaged(&address, 5 * sizeof(int), cudaMemAttachGlobal) == cudaSuccess,
              "there is managed memory");
  const nc::device_span<int> managed{static_cast<int*>(address), 5};

  nc::copy(from_nccl, managed, s);
  self.comm.all_reduce(from_nccl, pooled, nc::sum);
  self.comm.all_reduce(managed, pinned, nc::sum);
  self.comm.wait();
  self.expect(pooled.to_host(s) == sums, "NCCL's memory is summed into the pool's");
  self.expect(std::vector<int>(pinned.begin(), pinned.end()) == sums,
              "managed memory is summed into pinned");
  (void)cudaFree(address);
}

}  // namespace cases
