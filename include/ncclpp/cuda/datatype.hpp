#pragma once

#include <ncclpp/detail/base/config.hpp>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

NCCLPP_BEGIN_NAMESPACE

/// NCCL's element types. The values are those of ncclDataType_t.
enum class datatype : std::uint8_t {
  int8 = 0,
  uint8 = 1,
  int32 = 2,
  uint32 = 3,
  int64 = 4,
  uint64 = 5,
  float16 = 6,
  float32 = 7,
  float64 = 8,
  bfloat16 = 9,
  float8_e4m3 = 10,
  float8_e5m2 = 11,
};

namespace detail {

struct datatype_info {
  const char* name;
  std::size_t size;
};

/// By NCCL's number for the type. Unlike a switch, a look-up here is inlined in any program.
inline constexpr datatype_info datatypes[] = {
    {"int8", 1},        {"uint8", 1},       {"int32", 4},   {"uint32", 4},  {"int64", 8},
    {"uint64", 8},      {"float16", 2},     {"float32", 4}, {"float64", 8}, {"bfloat16", 2},
    {"float8_e4m3", 1}, {"float8_e5m2", 1}, {"unknown", 0}};

constexpr const datatype_info& info_of(datatype type) noexcept {
  constexpr std::size_t unknown = sizeof datatypes / sizeof *datatypes - 1;
  const auto number = static_cast<std::size_t>(type);
  return datatypes[number < unknown ? number : unknown];
}

constexpr bool is_fp8(datatype type) noexcept {
  return type == datatype::float8_e4m3 || type == datatype::float8_e5m2;
}

}  // namespace detail

/// The bytes in one element.
constexpr std::size_t size_of(datatype type) noexcept { return detail::info_of(type).size; }
/// The enumerator's name, such as "float32".
constexpr const char* name_of(datatype type) noexcept { return detail::info_of(type).name; }

/// The reductions that make sense for a type.
enum class reducible : std::uint8_t {
  none,      ///< It can only be moved.
  ordered,   ///< min and max, as for bool.
  additive,  ///< sum, avg and premul_sum, as for complex numbers.
  fully,     ///< All of them.
};

/// A base for datatype_traits: the type is `Lanes` values of `Type`, each reduced on its own.
template <datatype Type, std::size_t Lanes = 1, reducible Reductions = reducible::fully>
struct represented_as {
  static constexpr datatype type = Type;               ///< What a lane is.
  static constexpr std::size_t lanes = Lanes;          ///< How many there are.
  static constexpr reducible reductions = Reductions;  ///< What makes sense.
};

/// How NCCL sees a `T`. A type that it does not know is moved as bytes and cannot be reduced.
/// Specialise it for your own:
///
///     template <>
///     struct ncclpp::datatype_traits<std::complex<float>>
///         : represented_as<datatype::float32, 2, reducible::additive> {};
template <class T, class = void>
struct datatype_traits : represented_as<datatype::uint8, sizeof(T), reducible::none> {};

/// \cond
template <class T>
struct datatype_traits<T, std::enable_if_t<std::is_integral_v<T> && sizeof(T) == 1>>
    : represented_as<std::is_signed_v<T> ? datatype::int8 : datatype::uint8, 1,
                     std::is_same_v<T, bool> ? reducible::ordered : reducible::fully> {};
template <class T>
struct datatype_traits<T, std::enable_if_t<std::is_integral_v<T> && sizeof(T) == 4>>
    : represented_as<std::is_signed_v<T> ? datatype::int32 : datatype::uint32> {};
template <class T>
struct datatype_traits<T, std::enable_if_t<std::is_integral_v<T> && sizeof(T) == 8>>
    : represented_as<std::is_signed_v<T> ? datatype::int64 : datatype::uint64> {};
template <>
struct datatype_traits<__half> : represented_as<datatype::float16> {};
template <>
struct datatype_traits<float> : represented_as<datatype::float32> {};
template <>
struct datatype_traits<double> : represented_as<datatype::float64> {};
template <>
struct datatype_traits<__nv_bfloat16> : represented_as<datatype::bfloat16> {};
template <>
struct datatype_traits<__nv_fp8_e4m3> : represented_as<datatype::float8_e4m3> {};
template <>
struct datatype_traits<__nv_fp8_e5m2> : represented_as<datatype::float8_e5m2> {};
template <>
struct datatype_traits<__half2> : represented_as<datatype::float16, 2> {};
template <>
struct datatype_traits<__nv_bfloat162> : represented_as<datatype::bfloat16, 2> {};
/// \endcond

/// The datatype that a `T` is made of.
template <class T>
inline constexpr datatype datatype_of = datatype_traits<std::remove_cv_t<T>>::type;

namespace detail {

/// Whether a `T` may be copied as bytes. A type with traits of its own is trusted, because __half2
/// and thrust::complex are not formally trivial.
template <class T>
inline constexpr bool is_element =
    std::is_trivially_copyable_v<T> ||
    datatype_traits<std::remove_cv_t<T>>::reductions != reducible::none;

}  // namespace detail
NCCLPP_END_NAMESPACE
