// Communicators that are made from others, lent, given away and shared with raw NCCL.

#include <thread>

#include "cases.hpp"

namespace cases {
namespace {

std::vector<int> gathered(const any_communicator& comm, int value, nc::stream_ref stream) {
  const nc::device_buffer<int> own(comm.device(), {value});
  nc::device_buffer<int> all(comm.device(), static_cast<std::size_t>(comm.size()));
  comm.all_gather(own, all, stream);
  comm.wait(stream);
  return all.to_host(stream);
}

std::vector<int> ranks_from(int first, int end, int step = 1) {
  std::vector<int> ranks;
  for (int rank = first; step > 0 ? rank < end : rank > end; rank += step) ranks.push_back(rank);
  return ranks;
}

void expect_usable(participant& self, const any_communicator& comm, const char* claim) {
  const nc::stream stream{self.device};
  self.expect(gathered(comm, self.rank, stream) == ranks_from(0, self.size), claim);
}

template <class Error, class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  }
  return false;
}

/// A raw all_gather of the ranks. The handle may be a non-blocking one.
void expect_usable_raw(participant& self, ncclComm_t handle, const char* claim) {
  const nc::stream stream{self.device};
  const nc::device_buffer<int> own(self.device, {self.rank});
  nc::device_buffer<int> all(self.device, static_cast<std::size_t>(self.size));
  ncclResult_t result =
      ncclAllGather(own.data(), all.data(), 1, ncclInt32, handle, stream.native());
  while (result == ncclInProgress && ncclCommGetAsyncError(handle, &result) == ncclSuccess) {
    std::this_thread::yield();
  }
  self.expect(result == ncclSuccess && all.to_host(stream) == ranks_from(0, self.size), claim);
}

}  // namespace

void register_memory(participant& self) {
  const nc::communicator& comm = self.comm;
  const std::vector<int> sums(1024, self.triangle());
  for (const bool window : {false, true}) {
    nc::device_buffer<int> x(self.device, std::vector<int>(1024, self.rank + 1),
                             nc::memory_kind::nccl);
    if (window && nc::nccl_version() < 22700) {
      self.expect(throws<nc::unsupported_error>([&] { (void)comm.register_window(x); }),
                  "an old NCCL has no windows");
      continue;
    }
    const nc::registration kept = window ? comm.register_window(x) : comm.register_buffer(x);
    comm.all_reduce(x, nc::sum);
    self.expect(x.to_host(comm.stream()) == sums, window ? "a window adds" : "a buffer adds");
  }
  expect_usable(self, comm, "the communicator outlives its registrations");
}

void split_and_shrink(participant& self) {
  // The odd and the even ranks, each in reverse. With three ranks or more, rank 0 stays out.
  const int first = self.size >= 3 ? 1 : 0;
  nc::communicator half = self.comm.split(self.rank < first ? nc::no_color : self.rank % 2,
                                          /*key=*/-self.rank);
  self.expect(bool{half} == (self.rank >= first), "only no_color gives no communicator");
  if (half) {
    const int last = self.size - 1 - (self.size - 1 - self.rank) % 2;
    self.expect(gathered(half, self.rank, half.stream()) == ranks_from(last, first - 1, -2),
                "a child has its colour's ranks in the order of the keys");
    half.close();
  }
  expect_usable(self, self.comm, "the parent outlives its children");

  if (self.size > 1 && self.rank != 0) {
    if (nc::nccl_version() < 22700) {
      self.expect(throws<nc::unsupported_error>([&] { (void)self.comm.shrink({0}); }),
                  "an old NCCL cannot shrink");
    } else {
      nc::communicator rest = self.comm.shrink({0});
      self.expect(rest.previous_ranks() == ranks_from(1, self.size), "it knows the former ranks");
      self.expect(gathered(rest, self.rank, rest.stream()) == rest.previous_ranks(),
                  "the other ranks keep their order");
      rest.close();
    }
  }
  expect_usable(self, self.comm, "the parent outlives a shrink");
}

void borrow_the_handle(participant& self) {
  const nc::communicator_ref shared = self.comm;
  self.expect(shared.stream() == self.comm.stream(), "a reference to an owner shares its stream");
  expect_usable(self, shared, "a reference to an owner works");

  const nc::communicator_ref borrowed{self.comm.native()};
  self.expect(borrowed.rank() == self.rank && borrowed.size() == self.size &&
                  borrowed.device() == self.device,
              "a borrowed handle knows who it is");
  self.expect(throws<nc::usage_error>([&] { borrowed.barrier(); }), "it needs a stream");
  expect_usable(self, borrowed, "a borrowed handle works");
  const nc::stream stream{self.device};
  borrowed.barrier(stream);
  self.expect(borrowed.all_reduce_value(self.rank + 1, nc::sum, stream) == self.triangle(),
              "a borrowed handle reduces a host value");
}

void join_a_raw_rank(participant& self) {
  if (self.size == 1) return;
  nc::device_buffer<nc::unique_id> sent(
      self.device, {self.rank == 0 ? nc::unique_id::generate() : nc::unique_id{}});
  self.comm.broadcast(sent, 0);
  const nc::unique_id id = sent.to_host(self.comm.stream())[0];

  if (self.rank % 2 == 0) {
    nc::communicator ours{id, self.rank, self.size, self.device};
    expect_usable(self, ours, "an ncclpp rank hears from the raw ones");
    return ours.close();
  }
  ncclComm_t raw = nullptr;
  self.expect(ncclCommInitRank(&raw, self.size, id.native(), self.rank) == ncclSuccess,
              "a raw rank joins");
  expect_usable_raw(self, raw, "a raw rank hears from ncclpp's");
  self.expect(ncclCommDestroy(raw) == ncclSuccess, "a raw rank leaves");
}

void release_and_adopt(participant& self) {
  ncclComm_t handle = self.comm.release();
  self.expect(!self.comm, "a released communicator is empty");
  expect_usable_raw(self, handle, "a released handle works");
  nc::options settings;
  settings.blocking = nc::nccl_version() >= 22200;
  self.comm = nc::communicator::adopt(handle, settings);
  expect_usable(self, self.comm, "an adopted handle works");
}

void send_to_self_alone(participant& self) {
  const nc::device_buffer<int> x(self.device, {self.rank + 7});
  nc::device_buffer<int> y(self.device, {0});
  self.expect(throws<nc::usage_error>([&] { nc::group([&] { self.comm.recv(y, self.rank); }); }),
              "a group that only receives from its own rank is refused");
  // Outside a group only NCCL can tell, and a non-blocking communicator does not survive that.
  if (nc::nccl_version() >= 22200) {
    self.expect(throws<nc::usage_error>([&] { self.comm.send(x, self.rank); }),
                "a lone send to the own rank is refused");
  }
  self.comm.send_recv(x, self.rank, y, self.rank);
  self.expect(y.to_host(self.comm.stream())[0] == self.rank + 7, "a matched one then works");
  expect_usable(self, self.comm, "collectives then work");
}

}  // namespace cases
