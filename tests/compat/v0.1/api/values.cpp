// The version, element types, reductions, errors and the log.

#include <array>
#include <complex>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "cases.hpp"

#if NCCLPP_VERSION_MAJOR * 10000 + NCCLPP_VERSION_MINOR * 100 + NCCLPP_VERSION_PATCH < 100
#error "the version macros must work in the preprocessor"
#endif

struct force {
  float x, y, z;
};
template <>
struct ncclpp::datatype_traits<force> : represented_as<datatype::float32, 3> {};
template <>
struct ncclpp::datatype_traits<std::complex<float>>
    : represented_as<datatype::float32, 2, reducible::additive> {};

// The second parameter lets one specialisation cover a family of types.
enum class level : std::int32_t { low, high };
template <class T>
struct ncclpp::datatype_traits<T, std::enable_if_t<std::is_same_v<T, level>>>
    : represented_as<datatype::int32, 1, reducible::ordered> {};

namespace {

template <class T>
constexpr bool is_datatype(nc::datatype type, int nccl_value, const char* name) {
  using traits = nc::datatype_traits<T>;
  return nc::datatype_of<T> == type && nc::datatype_of<const T> == type && traits::type == type &&
         traits::lanes == 1 && traits::reductions == nc::reducible::fully &&
         static_cast<int>(type) == nccl_value && nc::size_of(type) == sizeof(T) &&
         same(nc::name_of(type), name);
}
static_assert(is_datatype<std::int8_t>(nc::datatype::int8, ncclInt8, "int8"));
static_assert(is_datatype<std::uint8_t>(nc::datatype::uint8, ncclUint8, "uint8"));
static_assert(is_datatype<std::int32_t>(nc::datatype::int32, ncclInt32, "int32"));
static_assert(is_datatype<std::uint32_t>(nc::datatype::uint32, ncclUint32, "uint32"));
static_assert(is_datatype<long long>(nc::datatype::int64, ncclInt64, "int64"));
static_assert(is_datatype<std::uint64_t>(nc::datatype::uint64, ncclUint64, "uint64"));
static_assert(is_datatype<__half>(nc::datatype::float16, ncclFloat16, "float16"));
static_assert(is_datatype<float>(nc::datatype::float32, ncclFloat32, "float32"));
static_assert(is_datatype<double>(nc::datatype::float64, ncclFloat64, "float64"));
static_assert(is_datatype<__nv_bfloat16>(nc::datatype::bfloat16, ncclBfloat16, "bfloat16"));
static_assert(is_datatype<__nv_fp8_e4m3>(nc::datatype::float8_e4m3, 10, "float8_e4m3"));
static_assert(is_datatype<__nv_fp8_e5m2>(nc::datatype::float8_e5m2, 11, "float8_e5m2"));
static_assert(nc::datatype_traits<__half2>::lanes == 2);
static_assert(nc::datatype_traits<__nv_bfloat162>::lanes == 2);
static_assert(nc::datatype_traits<bool>::reductions == nc::reducible::ordered);
static_assert(nc::datatype_traits<short>::reductions == nc::reducible::none);
static_assert(nc::represented_as<nc::datatype::int8>::lanes == 1);
NOTHROW(nc::size_of(nc::datatype::int8), nc::name_of(nc::datatype::int8));

template <nc::reduction_kind Kind>
constexpr bool is_reduction(nc::reduction_tag<Kind> tag, ncclRedOp_t op, const char* name) {
  const nc::reduction chosen = tag;
  return chosen.kind() == Kind && static_cast<int>(Kind) == op && same(name_of(Kind), name);
}
static_assert(is_reduction<nc::reduction_kind::sum>(nc::sum, ncclSum, "sum"));
static_assert(is_reduction<nc::reduction_kind::prod>(nc::prod, ncclProd, "prod"));
static_assert(is_reduction<nc::reduction_kind::min>(nc::min, ncclMin, "min"));
static_assert(is_reduction<nc::reduction_kind::max>(nc::max, ncclMax, "max"));
static_assert(is_reduction<nc::reduction_kind::avg>(nc::avg, ncclAvg, "avg"));
static_assert(same(name_of(nc::reduction_kind::premul_sum), "premul_sum"));
static_assert(same(name_of(nc::reduction_kind::none), "none"));
static_assert(std::is_trivially_copyable_v<nc::reduction>);
static_assert(only_explicitly<nc::reduction, ncclRedOp_t>);
static_assert(only_explicitly<nc::premul_sum<float>, float>);
static_assert(std::is_base_of_v<nc::reduction, nc::premul_sum<float>>);
NOTHROW(nc::reduction{nc::sum}.kind(), nc::premul_sum{1.0F});

static_assert(nc::no_color == NCCL_SPLIT_NOCOLOR);
static_assert(nc::no_timeout > 24h * 365 * 100);
HAS_TYPE(const std::chrono::milliseconds, nc::no_timeout);
HAS_TYPE(const nc::no_buffer_t, nc::no_buffer);

constexpr nc::call_site caller(nc::call_site where = nc::call_site::current()) { return where; }
static_assert(caller().line == __LINE__ && same(caller().file, __FILE__));
static_assert(nc::call_site::current("a.cpp", 3).line == 3);
static_assert(nc::call_site{}.line == 0 && same(nc::call_site{}.file, ""));
static_assert(nc::error_context{}.rank < 0 && nc::error_context{}.device < 0);
NOTHROW(nc::call_site::current());

constexpr nc::error_context context{"step", elsewhere, 2, 3};
static_assert(same(context.operation, "step") && context.where.line == 7);

// Makes an error as a program's own code would, and catches it by its base.
template <class Error, class Base, class... Extra>
Error checked_error(const Extra&... extra) {
  static_assert(copyable<Error> && std::is_nothrow_move_constructible_v<Error>);
  const Error made{"message", context, extra...};
  CHECK(throws<Base>([&] { throw Error{made}; }));
  CHECK(same(made.what(), "message") && made.operation() == "step" && made.where().line == 7);
  CHECK(made.rank() == 2 && made.device() == 3);
  HAS_TYPE(std::string_view, made.operation());
  HAS_TYPE(std::optional<int>, made.rank());
  HAS_TYPE(std::optional<int>, made.device());
  NOTHROW(made.operation(), made.where(), made.rank(), made.device());
  return made;
}

struct own_error : nc::usage_error {
  using usage_error::usage_error;
};

}  // namespace

CASE(errors) {
  checked_error<nc::error, std::runtime_error>();
  checked_error<nc::usage_error, nc::error>();
  checked_error<nc::device_mismatch_error, nc::usage_error>();
  checked_error<nc::size_error, nc::usage_error>();
  checked_error<nc::pointer_error, nc::usage_error>();
  checked_error<nc::overlap_error, nc::usage_error>();
  checked_error<nc::rank_error, nc::usage_error>();
  checked_error<own_error, nc::usage_error>();
  checked_error<nc::unsupported_error, nc::error>();
  CHECK(!nc::error("", {}).rank() && !nc::error("", {}).device());

  const cudaError_t code = cudaErrorUnknown;
  const auto cuda = checked_error<nc::cuda_error, nc::error>(code);
  CHECK(cuda.code() == code);
  CHECK(checked_error<nc::out_of_memory_error, nc::cuda_error>(code).code() == code);
  CHECK(checked_error<nc::device_fault_error, nc::cuda_error>(code).code() == code);
  const auto nccl = checked_error<nc::nccl_error, nc::error>(ncclSystemError, "why");
  CHECK(nccl.code() == ncclSystemError && nccl.detail() == "why");

  const ints ranks{1, 4};
  const auto comm = checked_error<nc::comm_error, nc::error>();
  CHECK(comm.suspects().empty());
  CHECK(checked_error<nc::comm_error, nc::error>(ranks).suspects() == ranks);
  CHECK(checked_error<nc::timeout_error, nc::comm_error>(ranks).suspects() == ranks);
  CHECK(checked_error<nc::peer_lost_error, nc::comm_error>(ranks).suspects() == ranks);
  CHECK(checked_error<nc::call_mismatch_error, nc::comm_error>(ranks).suspects() == ranks);
  CHECK(checked_error<nc::aborted_error, nc::comm_error>(ranks).suspects() == ranks);
  const auto lost = checked_error<nc::transport_error, nc::comm_error>(ncclRemoteError, "why");
  CHECK(lost.code() == ncclRemoteError && lost.detail() == "why" && lost.suspects().empty());
  CHECK(checked_error<nc::transport_error, nc::error>(ncclRemoteError, "", ranks).suspects() ==
        ranks);
  CHECK(checked_error<nc::rendezvous_error, nc::error>().suspects().empty());
  const auto absent = checked_error<nc::rendezvous_error, nc::error>(ranks);
  CHECK(absent.suspects() == ranks);
  NOTHROW(cuda.code(), nccl.code(), nccl.detail(), comm.suspects(), lost.code(), lost.detail(),
          absent.suspects());
  HAS_TYPE(const ints&, comm.suspects());
  HAS_TYPE(const std::string&, nccl.detail());
}

CASE(log_handlers) {
  static_assert(std::is_same_v<nc::log_handler, std::function<void(std::string_view)>>);
  std::string logged;
  CHECK(!nc::set_log_handler([&](std::string_view message) { logged = message; }));
  const nc::error failure{"report", {}};
  nc::log_failure(failure);
  CHECK(logged == "report");
  CHECK(nc::set_log_handler({}));
  NOTHROW(nc::log_failure(failure), nc::exit_on_failure(failure));
}

CASE_WITH_SITE(reductions) {
  nc::team{{0, 1}, quiet()}.run([&](nc::communicator& comm) {
    const int own = comm.rank() + 2;
    CHECK(comm.all_reduce_value(own, nc::sum) == 5 && comm.all_reduce_value(own, nc::prod) == 6);
    CHECK(comm.all_reduce_value(own, nc::min) == 2 && comm.all_reduce_value(own, nc::max) == 3);
    CHECK(comm.all_reduce_value(own, nc::avg) == 2);
    CHECK(comm.all_reduce_value(own, nc::reduction{ncclProd, where...}) == 6);
    CHECK(comm.all_reduce_value(own == 3, nc::max));
    CHECK(comm.all_reduce_value(force{1, 2, 3}, nc::sum).z == 6);
    CHECK(comm.all_reduce_value(std::complex<float>{1, 2}, nc::sum).imag() == 4);
    CHECK(comm.all_reduce_value(own == 3 ? level::high : level::low, nc::max) == level::high);

    nc::device_buffer<double> x(comm.device(), {1.0});
    nc::device_buffer<double> factor(comm.device(), {3.0});
    HAS_TYPE(nc::premul_sum<double>, nc::premul_sum{factor});
    CHECK(nc::premul_sum{0.25}.kind() == nc::reduction_kind::premul_sum);
    comm.all_reduce(x, nc::premul_sum{0.25});
    comm.all_reduce(x, nc::premul_sum<double>{factor, where...});
    CHECK(x.to_host(comm.stream()).at(0) == 3);
  });
}

CASE_WITH_SITE(ids_and_versions) {
  static_assert(std::is_trivially_copyable_v<nc::unique_id>);
  static_assert(std::is_nothrow_default_constructible_v<nc::unique_id>);
  const nc::unique_id id = nc::unique_id::generate(where...);
  const nc::unique_id converted = id.native();
  HAS_TYPE(const ncclUniqueId&, id.native());
  NOTHROW(id.native(), id == converted, id != converted);
  CHECK(id == converted && id != nc::unique_id{});
  CHECK(nc::nccl_version(where...) == NCCL_VERSION_CODE);
}
