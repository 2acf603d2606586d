#include <array>
#include <base/expect.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <ncclpp/cuda/any_span.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/pinned_buffer.hpp>
#include <numeric>

#include "gpu.hpp"

using ints = nc::device_buffer<int>;

static_assert(is_move_only<ints> && is_move_only<nc::pinned_buffer<int>>);
static_assert(std::is_convertible_v<ints&, nc::device_span<const int>>);
static_assert(std::is_convertible_v<nc::device_span<int>, nc::any_span>);
static_assert(!std::is_convertible_v<const ints&, nc::device_span<int>>);
static_assert(!std::is_convertible_v<ints, nc::device_span<const int>>);
static_assert(!std::is_convertible_v<ints, nc::any_span>);
static_assert(!std::is_convertible_v<ints&, nc::device_span<unsigned>>);

TEST_CASE("a buffer made from host data is ready on any stream", "[gpu]") {
  const auto kind =
      GENERATE(nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl);
  std::vector<int> host(1 << 18);
  std::iota(host.begin(), host.end(), 0);
  const nc::stream stream{gpu};
  ints x(gpu, host, kind);
  CHECK((x.to_host(stream) == host));
  CHECK(x.kind() == kind);
  CHECK(x.device() == gpu);
  CHECK(x.size_bytes() == 4 * host.size());

  int* const raw = x.release();
  CHECK_ERROR(nc::usage_error, "moved from or released", x.to_host(stream));
  x = ints::adopt(raw, host.size(), kind);
  CHECK(x.native() == raw);
  CHECK(x.subspan(5, 2).to_host(stream) == std::vector{5, 6});
  x = {};
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a stream-ordered buffer waits for nothing, and may outlive its stream", "[gpu]") {
  std::optional<nc::stream> stream{gpu};
  ints survivor(*stream, 1);
  nc::pinned_buffer<int> host{std::vector{1, 2, 3, 0, 0, 0}};
  closed_gate gate{stream->native()};
  {
    ints x(*stream, 3);
    CHECK(x.kind() == nc::memory_kind::pool);
    nc::copy(host.subspan(0, 3), x, *stream);
    nc::copy(x, host.subspan(3, 3), *stream);
  }
  CHECK(host[5] == 0);
  gate.open();
  stream->synchronize();
  CHECK(std::vector(host.begin(), host.end()) == std::vector{1, 2, 3, 1, 2, 3});
  stream.reset();
  survivor = {};
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("empty buffers work, and impossible ones are refused", "[gpu]") {
  const nc::stream stream{gpu};
  ints none(gpu, 0);
  CHECK(none.empty());
  CHECK(none.device() == gpu);
  CHECK(none.to_host(stream).empty());
  CHECK(ints(stream, 0).empty());
  CHECK(ints::adopt(nullptr, 0).empty());
  CHECK(nc::pinned_buffer<int>(0).empty());
  CHECK(nc::device_span<int>(nullptr, 0).empty());
  nc::fill_zero(none, stream);
  CHECK_ERROR(nc::usage_error, "on no GPU", ints{}.device());

  constexpr std::size_t huge = std::size_t{1} << 44U;
  CHECK_ERROR(nc::size_error, "overflow", ints(gpu, SIZE_MAX / 2));
  CHECK_ERROR(nc::size_error, "overflow", nc::pinned_buffer<int>(SIZE_MAX / 2));
  CHECK_ERROR(nc::out_of_memory_error, "70368744177664 bytes failed on GPU 0", ints(gpu, huge));
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(ints(gpu, {4}).to_host(stream) == std::vector{4});
}

TEST_CASE("a span asks CUDA what its pointer is", "[gpu]") {
  using span = nc::device_span<int>;
  ints x(gpu, 4);
  nc::pinned_buffer<int> pinned(gpu, 4);
  std::vector<int> pageable(4);
  auto* const askew = reinterpret_cast<char*>(x.data()) + 1;
  CHECK(span(x.data() + 1, 3).device() == gpu);
  CHECK_FALSE(span(pinned.data(), 4).device());
  CHECK_ERROR(nc::pointer_error, "null pointer to 4 elements", span(nullptr, 4));
  CHECK_ERROR(nc::pointer_error, "pageable host memory", span(pageable.data(), 4));
  CHECK_ERROR(nc::pointer_error, "pageable host memory", span(pageable));
  CHECK_ERROR(nc::pointer_error, "aligned to 4", nc::any_span(askew, 1, nc::datatype::int32));
  CHECK_ERROR(nc::size_error, "overflow", span(x.data(), SIZE_MAX));
  CHECK_ERROR(nc::usage_error, "no datatype 99", nc::any_span(x.data(), 1, nc::datatype{99}));
  CHECK_ERROR(nc::pointer_error, "pinned or managed", ints::adopt(pinned.data(), 4));
  CHECK_ERROR(nc::pointer_error, "not pinned", nc::pinned_buffer<int>::adopt(x.data(), 4));
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("sub-ranges stay inside their buffer", "[gpu]") {
  const nc::stream stream{gpu};
  const ints x(gpu, {0, 1, 2, 3, 4, 5});
  CHECK(x.part(1, 3).to_host(stream) == std::vector{2, 3});
  CHECK(x.subspan(6, 0).empty());
  CHECK(nc::device_span{x}.size_bytes() == 24);
  CHECK_ERROR(nc::size_error, "3 elements from offset 4 do not fit in 6", x.subspan(4, 3));
  CHECK_ERROR(nc::size_error, "do not fit", x.subspan(2, SIZE_MAX));
  CHECK_ERROR(nc::size_error, "no part 0 of 4", x.part(0, 4));
  CHECK_ERROR(nc::size_error, "no part 3 of 3", x.part(3, 3));
  CHECK_ERROR(nc::size_error, "no part 0 of 0", x.part(0, 0));

  const nc::any_span any = nc::any_span{x}.subspan(2, 3);
  CHECK(any.data() == x.data() + 2);
  CHECK(any.size_bytes() == 12);
  CHECK(any.type() == nc::datatype::int32);
  CHECK(any.device() == gpu);
  CHECK_FALSE(any.writable());
  CHECK_ERROR(nc::size_error, "do not fit in 3", any.subspan(3, 1));
  CHECK_ERROR(nc::usage_error, "pointer to const", nc::fill_zero(any, stream));
}

TEST_CASE("copies go between any kinds of memory, and are checked", "[gpu]") {
  const nc::stream stream{gpu};
  const std::vector<int> source{1, 2, 3};
  ints a(gpu, 3);
  ints b(gpu, 3, nc::memory_kind::pool);
  nc::pinned_buffer<int> pinned(3);
  std::array<int, 3> target{};
  nc::copy(source, a, stream);
  nc::copy(a, a, stream);
  nc::copy(a, b, stream);
  nc::copy(nc::any_span{b}, pinned, stream);
  nc::copy(pinned, target, stream);
  stream.synchronize();
  CHECK(target == std::array{1, 2, 3});

  const nc::any_span floats{b.data(), 3, nc::datatype::float32};
  CHECK_ERROR(nc::size_error, "3 elements, output 2", nc::copy(a, b.subspan(0, 2), stream));
  CHECK_ERROR(nc::overlap_error, "overlap", nc::copy(a.subspan(0, 2), a.subspan(1, 2), stream));
  CHECK_ERROR(nc::usage_error, "int32, output elements 1 x float32", nc::copy(a, floats, stream));

  nc::pinned_buffer<int> moved = take(pinned);
  CHECK_ERROR(nc::usage_error, "the output was moved from", nc::copy(a, pinned, stream));
  CHECK_ERROR(nc::usage_error, "moved from", pinned.subspan(0, 0));
  pinned = nc::pinned_buffer<int>::adopt(moved.release(), 3);
  CHECK(std::as_const(pinned)[2] == 3);
}

TEST_CASE("pinned and untyped memory is made from lists, and has parts", "[gpu]") {
  const nc::stream stream{gpu};
  nc::pinned_buffer<int> host(gpu, {1, 2, 3, 4});
  CHECK(host.part(1, 2).to_host(stream) == std::vector{3, 4});
  CHECK(nc::pinned_buffer<int>(gpu, {3}).size() == 1);
  const nc::any_span last = nc::any_span{host}.part(3, 4);
  CHECK(last.data() == host.data() + 3);
  CHECK(last.size() == 1);
  CHECK_ERROR(nc::size_error, "no part 0 of 3", nc::any_span{host}.part(0, 3));
}
