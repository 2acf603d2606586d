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

constexpr bool is_fp8(datatype type) noexcept {
  return type == datatype::float8_e4m3 || type == datatype::float8_e5m2;
}

}  // namespace detail

/// The bytes in one element.
constexpr std::size_t size_of(datatype type) noexcept {
  switch (type) {
    case datatype::int8:
    case datatype::uint8:
    case datatype::float8_e4m3:
    case datatype::float8_e5m2: return 1;
    case datatype::float16:
    case datatype::bfloat16: return 2;
    case datatype::int32:
    case datatype::uint32:
    case datatype::float32: return 4;
    case datatype::int64:
    case datatype::uint64:
    case datatype::float64: return 8;
  }
  return 0;
}

/// The enumerator's name, such as "float32".
constexpr const char* name_of(datatype type) noexcept {
  switch (type) {
    case datatype::int8: return "int8";
    case datatype::uint8: return "uint8";
    case datatype::int32: return "int32";
    case datatype::uint32: return "uint32";
    case datatype::int64: return "int64";
    case datatype::uint64: return "uint64";
    case datatype::float16: return "float16";
    case datatype::float32: return "float32";
    case datatype::float64: return "float64";
    case datatype::bfloat16: return "bfloat16";
    case datatype::float8_e4m3: return "float8_e4m3";
    case datatype::float8_e5m2: return "float8_e5m2";
  }
  return "unknown";
}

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
