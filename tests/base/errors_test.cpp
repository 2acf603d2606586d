#include <memory>
#include <ncclpp/api.hpp>
#include <ncclpp/detail/base/check.hpp>
#include <ncclpp/errors.hpp>
#include <ncclpp/log.hpp>
#include <type_traits>
#include <vector>

#include "expect.hpp"

namespace {

template <class Base, class... Derived>
constexpr bool is_base_of_all = (std::is_convertible_v<Derived*, Base*> && ...);

static_assert(is_base_of_all<std::runtime_error, nc::error>);
static_assert(is_base_of_all<nc::error, nc::cuda_error, nc::nccl_error, nc::usage_error,
                             nc::comm_error, nc::rendezvous_error, nc::unsupported_error>);
static_assert(is_base_of_all<nc::cuda_error, nc::out_of_memory_error, nc::device_fault_error>);
static_assert(is_base_of_all<nc::usage_error, nc::device_mismatch_error, nc::size_error,
                             nc::pointer_error, nc::overlap_error, nc::rank_error>);
static_assert(is_base_of_all<nc::comm_error, nc::timeout_error, nc::peer_lost_error,
                             nc::call_mismatch_error, nc::aborted_error, nc::transport_error>);

void check_cuda(int code, nc::call_site where = nc::call_site::current()) {
  nc::detail::check(nc::detail::cuda_of<nc::linked_api>, static_cast<cudaError_t>(code), "cudaCall",
                    {"step", where, 2, 3});
}

}  // namespace

TEST_CASE("a CUDA error says what failed, where and on which GPU") {
  const auto error = expect::thrown_by<nc::cuda_error>([] { check_cuda(1, {"src/train.cpp", 9}); });
  CHECK_THAT(error.what(),
             Catch::Matchers::StartsWith("step at train.cpp:9 on rank 2: cudaCall "
                                         "failed on GPU 3 with cudaErrorInvalidValue"));
  CHECK(error.code() == cudaErrorInvalidValue);
  CHECK(error.operation() == "step");
  CHECK(error.where().file == std::string{"src/train.cpp"});
  CHECK(error.rank() == 2);
  CHECK(error.device() == 3);
  CHECK_NOTHROW(check_cuda(cudaSuccess));

  const nc::error bare{"bare", {}};
  CHECK_FALSE(bare.rank());
  CHECK_FALSE(bare.device());
}

TEST_CASE("the code chooses a CUDA error's type and advice") {
  CHECK_ERROR(nc::out_of_memory_error, "cudaErrorMemoryAllocation", check_cuda(2));
  CHECK_ERROR(nc::cuda_error, "reboot", check_cuda(cudaErrorSystemDriverMismatch));
  for (const int sticky : {214, 700, 710, 719}) {
    CHECK_ERROR(nc::device_fault_error, "the process must restart", check_cuda(sticky));
  }
  for (const int recoverable : {101, 704, 900}) {
    CHECK_ERROR(nc::cuda_error, std::to_string(recoverable), check_cuda(recoverable));
  }
}

TEST_CASE("a kept fault is thrown again with its own type and fields") {
  using nc::detail::fault_kind;
  const auto raise = [](fault_kind kind) {
    nc::detail::throw_fault({kind, "message", {}, {1, 3}, ncclRemoteError, "hint"});
  };
  CHECK_THROWS_AS(raise(fault_kind::timeout), nc::timeout_error);
  CHECK_THROWS_AS(raise(fault_kind::peer_lost), nc::peer_lost_error);
  CHECK_THROWS_AS(raise(fault_kind::mismatch), nc::call_mismatch_error);
  CHECK_THROWS_AS(raise(fault_kind::aborted), nc::aborted_error);
  const auto transport =
      expect::thrown_by<nc::transport_error>([&] { raise(fault_kind::transport); });
  CHECK(transport.suspects() == std::vector{1, 3});
  CHECK(transport.code() == ncclRemoteError);
  CHECK(transport.detail() == "hint");

  const auto first = expect::thrown_by<nc::nccl_error>([&] { raise(fault_kind::nccl); });
  const auto again = expect::thrown_by<nc::nccl_error>(
      [&] { nc::detail::throw_fault(nc::detail::fault_of(first, {})); });
  CHECK(again.code() == ncclRemoteError);
  CHECK(again.detail() == "hint");
  const auto cuda = expect::thrown_by<nc::cuda_error>([] { check_cuda(700); });
  CHECK_THROWS_AS(nc::detail::throw_fault(nc::detail::fault_of(cuda, {})), nc::device_fault_error);
}

TEST_CASE("a result holds a value or the error with its type") {
  using result = nc::result<std::unique_ptr<int>>;
  result good = nc::detail::access::attempt<result>([] { return std::make_unique<int>(7); });
  REQUIRE(good);
  CHECK(**good == 7);
  CHECK(*std::as_const(good)->get() == 7);
  CHECK_THROWS_AS(good.error(), nc::usage_error);
  const std::unique_ptr<int> taken = *std::move(good);
  CHECK(*taken == 7);

  result first = nc::detail::access::attempt<result>([]() -> std::unique_ptr<int> {
    throw nc::size_error{"too big", {}};
  });
  const result bad = std::move(first);
  CHECK_FALSE(bad.has_value());
  CHECK(bad.error().what() == std::string{"too big"});
  CHECK_THROWS_AS(*bad, nc::size_error);

  CHECK_THROWS_AS(
      nc::detail::access::attempt<result>([]() -> std::unique_ptr<int> { throw std::bad_alloc{}; }),
      std::bad_alloc);
}

TEST_CASE("the log goes to the program's handler, which may throw") {
  std::vector<std::string> lines;
  const nc::log_handler previous = nc::set_log_handler([&](std::string_view line) {
    lines.emplace_back(line);
    throw std::runtime_error("disk full");
  });
  nc::detail::log("one");
  CHECK(nc::set_log_handler(previous));
  nc::detail::log("this line is a test's");
  CHECK(lines == std::vector<std::string>{"one"});
}
