// A bucket's results, on simulated GPUs and on a real one.

#include <catch2/generators/catch_generators.hpp>
#include <cstring>
#include <ncclpp/ncclpp.hpp>
#include <support/library.hpp>
#include <support/support.hpp>

namespace bucket_data {
namespace {

namespace nc = ncclpp;
using bytes = std::vector<unsigned char>;
using findings = std::vector<std::string>;
using support::patient;

struct shape {
  nc::datatype type;
  std::size_t count;
  std::size_t gap = 0;  ///< In elements, in front of it.
};

/// Every type size at every alignment, with lengths around those of a word and of a block's piece,
/// and two that stay in place.
std::vector<shape> mixed_shapes() {
  using type = nc::datatype;
  std::vector<shape> shapes{{type::float32, 150'001}, {type::int32, 0}};
  std::size_t gap = 0;
  for (const std::size_t count : {1U, 3U, 4U, 17U, 255U, 1024U, 3073U, 4096U, 4097U, 16'385U}) {
    for (const type each : {type::uint8, type::float16, type::float32, type::int64}) {
      shapes.push_back({each, count, gap++ % 7});
    }
  }
  shapes.push_back({type::float64, 9, 1});
  return shapes;
}

/// Tensors in one buffer, which is compared as a whole, so that a write beside a tensor is caught.
/// The elements are 1 to 5 in turn, times some multiple.
class tensors {
 public:
  tensors(const nc::communicator_base& comm, std::vector<shape> shapes)
      : comm_(comm), shapes_(std::move(shapes)) {
    std::size_t end = 0;
    for (const shape& each : shapes_) {
      const std::size_t size = nc::size_of(each.type);
      offsets_.push_back((end + 15) / 16 * 16 + each.gap * size);
      end = offsets_.back() + each.count * size;
    }
    memory_ = nc::device_buffer<unsigned char>{comm.device(), end + 16};
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      bucket.add(nc::any_span{memory_.data() + offsets_[i], shapes_[i].count, shapes_[i].type});
    }
  }

  void set(int multiple, nc::stream_ref stream) {
    const bytes values = image(multiple);
    nc::copy(values, memory_, stream);
    stream.synchronize();
  }

  [[nodiscard]] bool hold(int multiple, nc::stream_ref stream) const {
    return memory_.to_host(stream) == image(multiple);
  }

 private:
  template <class T>
  static void put(unsigned char* at, T value) {
    std::memcpy(at, &value, sizeof value);
  }

  [[nodiscard]] bytes image(int multiple) const {
    bytes all(memory_.size(), static_cast<unsigned char>(0xA0 + comm_.rank()));
    for (std::size_t t = 0; t < shapes_.size(); ++t) {
      const nc::datatype type = shapes_[t].type;
      for (std::size_t i = 0; i < shapes_[t].count; ++i) {
        unsigned char* const at = &all[offsets_[t] + i * nc::size_of(type)];
        const int value = multiple * static_cast<int>(1 + (i + t) % 5);
        switch (type) {
          case nc::datatype::uint8: put(at, static_cast<std::uint8_t>(value)); break;
          case nc::datatype::int64: put(at, std::int64_t{value}); break;
          case nc::datatype::float16: put(at, __float2half(static_cast<float>(value))); break;
          case nc::datatype::float64: put(at, static_cast<double>(value)); break;
          default: put(at, static_cast<float>(value));
        }
      }
    }
    return all;
  }

  const nc::communicator_base& comm_;
  std::vector<shape> shapes_;
  std::vector<std::size_t> offsets_;
  nc::device_buffer<unsigned char> memory_;

 public:
  nc::bucket bucket{comm_};
};

findings use_buckets(const nc::communicator& comm) {
  findings wrong;
  const auto expect = [&](bool holds, const char* what) {
    if (!holds) wrong.emplace_back(what);
  };
  const nc::device_guard guard{comm.device()};
  const nc::stream_ref own = comm.stream();
  const nc::stream other{comm.device()};
  const int mine = comm.rank() + 1;
  const int total = comm.size() * (comm.size() + 1) / 2;
  tensors mixed{comm, mixed_shapes()};
  // More pieces than one upload holds.
  tensors floats{comm, std::vector<shape>(4200, {nc::datatype::float32, 5, 1})};

  mixed.set(mine, own);
  comm.all_reduce(mixed.bucket, nc::sum);
  expect(mixed.hold(total, other), "a sum, read on another stream");

  mixed.set(mine, own);
  comm.all_reduce(mixed.bucket, nc::max, nc::stream_ref::per_thread());
  expect(mixed.hold(comm.size(), own), "a maximum on the per-thread stream");

  mixed.set(mine, own);
  comm.broadcast(mixed.bucket, comm.size() - 1, other);
  expect(mixed.hold(comm.size(), own), "a broadcast");

  // With one rank too, this changes the values.
  floats.set(mine, own);
  mixed.set(mine, own);
  nc::group([&] {
    comm.all_reduce(floats.bucket, nc::premul_sum{2.0F});
    comm.all_reduce(mixed.bucket, nc::min);
  });
  expect(floats.hold(2 * total, own) && mixed.hold(1, own), "two buckets in a group");

  tensors captured{comm, std::vector<shape>(40, {nc::datatype::float32, 300, 2})};
  const nc::graph step =
      nc::capture(other, [&] { comm.all_reduce(captured.bucket, nc::premul_sum{3.0F}, other); });
  for (const int times : {1, 2}) {
    captured.set(times * mine, own);
    step.launch(own);
    expect(captured.hold(3 * times * total, other), "a graph");
  }
  comm.wait();
  return wrong;
}

/// Unlike a communicator from a bare id, this one compares its calls.
nc::communicator connect_job(const support::rank_context& self) {
  const auto broadcast = [&](void* data, std::size_t size) {
    if (self.rank() == 0) self.put("ticket", {static_cast<const char*>(data), size});
    self.get("ticket").copy(static_cast<char*>(data), size);
  };
  const nc::placement place{self.rank(), self.size(), self.rank(), self.size()};
  return nc::connect(nc::job::from_broadcast(place, broadcast), nc::device{self.device()},
                     patient());
}

}  // namespace

NCCLPP_RANK_PROGRAM(buckets) {
  const auto id = self.from_root([] { return nc::unique_id::generate(); });
  nc::communicator comm{id, self.rank(), self.size(), nc::device{self.device()}, patient()};
  CHECK(use_buckets(comm) == findings{});
  self.barrier();
  comm.close();
}

NCCLPP_RANK_PROGRAM(buckets_in_a_mesh) {
  nc::mesh mesh{connect_job(self), {{"dp", 2}, {"tp", 2}}};
  CHECK(use_buckets(mesh["dp"]) == findings{});
  mesh.close();
}

NCCLPP_RANK_PROGRAM(differing_buckets) {
  const nc::communicator comm = connect_job(self);
  // The sizes add up to the same, so NCCL sees nothing wrong.
  std::vector<shape> shapes(30, {nc::datatype::float32, 64});
  shapes[self.rank() == 0 ? 17 : 20].count = 32;
  const tensors differing{comm, shapes};
  std::string message;
  try {
    comm.all_reduce(differing.bucket, nc::sum);
    comm.verify();
  } catch (const nc::call_mismatch_error& caught) {
    message = caught.what();
  }
  CAPTURE(message);
  CHECK(message.find("tensor 17 is 32 x float32") != std::string::npos);
  CHECK(message.find("tensor 17 is 64 x float32") != std::string::npos);
  self.barrier();
}

TEST_CASE("buckets are right between two processes", "[gpu]") {
  support::launch_options options;
  options.time_limit = std::chrono::seconds{40};
  support::require_ranks("buckets", 2, options);
}

TEST_CASE("buckets that differ between processes are told which tensor does", "[gpu]") {
  support::launch_options options;
  options.time_limit = std::chrono::seconds{40};
  support::require_ranks("differing_buckets", 2, options);
}

TEST_CASE("buckets stay inside their tensors on one rank", "[gpu][memcheck]") {
  nc::communicator comm{nc::unique_id::generate(), 0, 1, nc::device{0}, patient()};
  CHECK(use_buckets(comm) == findings{});
  comm.close();
}

TEST_CASE("buckets are right along an axis of a mesh") {
  support::require_ranks("buckets_in_a_mesh", 4);
}

TEST_CASE("buckets are right with a thread for each GPU") {
  nc::options settings = patient();
  settings.blocking = GENERATE(true, false);
  if (*settings.blocking) settings.check_calls = nc::call_check::strict;
  nc::team team{{0, 1, 2}, settings};
  findings wrong[3];
  team.run([&](nc::communicator& comm) { wrong[comm.rank()] = use_buckets(comm); });
  for (const findings& of_rank : wrong) CHECK(of_rank == findings{});
  team.close();
}

}  // namespace bucket_data
