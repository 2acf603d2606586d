#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <ncclpp/collectives/reduction.hpp>
#include <ncclpp/cuda/datatype.hpp>
#include <ncclpp/detail/base/clock.hpp>
#include <random>
#include <set>
#include <vector>

#include "expect.hpp"

using namespace std::chrono_literals;

namespace {

template <class T>
constexpr bool is_nccl_type(int code, std::string_view name) {
  constexpr nc::datatype type = nc::datatype_of<const T>;
  return static_cast<int>(type) == code && size_of(type) == sizeof(T) &&
         std::string_view{name_of(type)} == name &&
         nc::datatype_traits<T>::reductions == nc::reducible::fully;
}

template <class T>
constexpr bool is_only_moved = nc::datatype_traits<T>::reductions ==
                               nc::reducible::none&& nc::datatype_traits<T>::lanes == sizeof(T);

}  // namespace

TEST_CASE("types and reductions have NCCL's numbers") {
  CHECK(is_nccl_type<signed char>(ncclInt8, "int8"));
  CHECK(is_nccl_type<unsigned char>(ncclUint8, "uint8"));
  CHECK(is_nccl_type<int>(ncclInt32, "int32"));
  CHECK(is_nccl_type<unsigned>(ncclUint32, "uint32"));
  CHECK(is_nccl_type<long>(ncclInt64, "int64"));
  CHECK(is_nccl_type<long long>(ncclInt64, "int64"));
  CHECK(is_nccl_type<std::size_t>(ncclUint64, "uint64"));
  CHECK(is_nccl_type<__half>(ncclFloat16, "float16"));
  CHECK(is_nccl_type<float>(ncclFloat32, "float32"));
  CHECK(is_nccl_type<double>(ncclFloat64, "float64"));
  CHECK(is_nccl_type<__nv_bfloat16>(ncclBfloat16, "bfloat16"));
#if NCCL_VERSION_CODE >= 22400
  CHECK(is_nccl_type<__nv_fp8_e4m3>(ncclFloat8e4m3, "float8_e4m3"));
  CHECK(is_nccl_type<__nv_fp8_e5m2>(ncclFloat8e5m2, "float8_e5m2"));
#endif
  CHECK(nc::datatype_traits<__half2>::lanes == 2);
  CHECK(nc::datatype_of<__nv_bfloat162> == nc::datatype::bfloat16);
  CHECK(is_only_moved<short>);
  CHECK(is_only_moved<long double>);
  CHECK(is_only_moved<std::byte>);

  const std::pair<std::string_view, ncclRedOp_t> reductions[] = {
      {"sum", ncclSum}, {"prod", ncclProd}, {"max", ncclMax}, {"min", ncclMin}, {"avg", ncclAvg}};
  for (const auto& [name, code] : reductions) {
    CHECK(std::string_view{name_of(static_cast<nc::reduction_kind>(code))} == name);
  }
}

TEST_CASE("a duration is read as people write it") {
  using nc::detail::parse_duration;
  CHECK(parse_duration("90") == 90s);
  CHECK(parse_duration(" 90 S ") == 90s);
  CHECK(parse_duration("1.5min") == 90s);
  CHECK(parse_duration("500ms") == 500ms);
  CHECK(parse_duration("0.29") == 290ms);
  CHECK(parse_duration("99999999999999999999") == nc::no_timeout);
  CHECK(parse_duration("10m") == 10min);
  CHECK(parse_duration("1.5h") == 90min);
  CHECK(parse_duration("30sec") == 30s);
  CHECK(parse_duration("30 Seconds\r") == 30s);
  CHECK(parse_duration(".5 hrs") == 30min);
  CHECK(parse_duration("2d") == 48h);
  CHECK(parse_duration("1h30m0s") == 90min);
  CHECK(parse_duration("1 min 30 s") == 90s);
  CHECK(parse_duration(" OFF ") == nc::no_timeout);
  for (const char* nonsense : {"", "0", "-5", "s", "1.2.3", "1e3", "0.1ms", "5 s x", "1h30", "9 0",
                               "10:00", "1,5h", "5 months", "5ss", "1h.s", "5 m s", "on"}) {
    CAPTURE(nonsense);
    CHECK_FALSE(parse_duration(nonsense));
  }
}

TEST_CASE("a message quotes a variable without its control characters") {
  const expect::variable timeout{"NCCLPP_TIMEOUT", "a\x1b[2J\nb"};
  CHECK_ERROR(nc::usage_error, "is \"a [2J b\"",
              nc::detail::check_timeout_variables({"test", nc::call_site::current()}));
  CHECK_ERROR(nc::usage_error, "no file a b",
              nc::detail::refuse({"test", nc::call_site::current()}, "no file ", "a\nb"));
}

TEST_CASE("a duration is written with a fitting unit") {
  using nc::detail::text;
  CHECK(text(250ms) == "250 ms");
  CHECK(text(1500ms) == "1.5 s");
  CHECK(text(119'000ms) == "119 s");
  CHECK(text(600'000ms) == "10 min");
}

TEST_CASE("no_timeout never passes") {
  const auto now = nc::detail::clock::now();
  CHECK(nc::detail::after(now, nc::no_timeout) == nc::detail::clock::time_point::max());
  CHECK(nc::detail::after(now, 5ms) == now + 5ms);
}

TEST_CASE("a lean_vector holds what a std::vector would") {
  // Strings too long to be kept inline show a missed or repeated move, copy or destruction.
  const auto item = [](unsigned number) { return std::string(40, 'x') + std::to_string(number); };
  nc::detail::lean_vector<std::string> lean;
  std::vector<std::string> standard;
  std::minstd_rand random;
  for (unsigned step = 0; step < 3000; ++step) {
    const auto at = static_cast<std::ptrdiff_t>(random() % (standard.size() + 1));
    const std::ptrdiff_t end = std::min(at + step % 3, static_cast<std::ptrdiff_t>(lean.size()));
    switch (random() % 7) {
      case 0: lean.push_back(item(step)), standard.push_back(item(step)); break;
      case 1: lean.push_back(lean.emplace_back()), standard.resize(standard.size() + 2); break;
      case 2:
        lean.erase(lean.begin() + at, lean.begin() + end);
        standard.erase(standard.begin() + at, standard.begin() + end);
        break;
      case 3:
        if (step % 8 == 0) lean.resize(step % 24), standard.resize(step % 24);
        break;
      case 4: lean = decltype(lean){lean}; break;
      default:
        CHECK(*lean.insert(lean.begin() + at, item(step)) == item(step));
        standard.insert(standard.begin() + at, item(step));
    }
    REQUIRE(std::vector<std::string>(lean.begin(), lean.end()) == standard);
  }
  CHECK_THROWS_AS(lean.reserve(~std::size_t{0} / 2), std::bad_alloc);
}

TEST_CASE("mix tells apart pairs of small numbers, and of nearby addresses and numbers") {
  const std::uint64_t base = GENERATE(0ULL, 0x5612'3456'7000ULL);
  constexpr std::uint64_t side = 128;
  std::set<std::uint64_t> hashes;
  for (std::uint64_t seed = base; seed < base + side; ++seed) {
    for (std::uint64_t value = 0; value < side; ++value)
      hashes.insert(nc::detail::mix(seed, value));
  }
  CHECK(hashes.size() == side * side);
}
