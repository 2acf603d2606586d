#pragma once

/// \file
/// How a collective combines the ranks' elements.

#include <ncclpp/cuda/device_span.hpp>

#include <cstring>

NCCLPP_BEGIN_NAMESPACE

/// Which reduction a call makes. The first five values are those of ncclRedOp_t.
enum class reduction_kind : std::uint8_t {
  sum = 0,
  prod = 1,
  max = 2,
  min = 3,
  avg = 4,
  premul_sum = 5,
  none = 6,
};

/// The enumerator's name, such as "sum".
constexpr const char* name_of(reduction_kind kind) noexcept {
  // clang-format off
  switch (kind) {
    case reduction_kind::sum:        return "sum";
    case reduction_kind::prod:       return "prod";
    case reduction_kind::max:        return "max";
    case reduction_kind::min:        return "min";
    case reduction_kind::avg:        return "avg";
    case reduction_kind::premul_sum: return "premul_sum";
    case reduction_kind::none:       break;
  }
  // clang-format on
  return "none";
}

namespace detail {

/// The factor of a premul_sum: its bytes, or the bytes of its address on the GPU.
struct factor {
  alignas(8) unsigned char bytes[8] = {};
  bool on_device = false;
};

constexpr bool allows(reducible type, reduction_kind kind) noexcept {
  const bool compares = kind == reduction_kind::min || kind == reduction_kind::max;
  switch (type) {
    case reducible::ordered: return compares;
    case reducible::additive: return !compares && kind != reduction_kind::prod;
    default: return type == reducible::fully;
  }
}

}  // namespace detail

/// The type of `sum`, `prod`, `min`, `max` and `avg`, with which a call is checked as it compiles.
template <reduction_kind Kind>
struct reduction_tag {};

inline constexpr reduction_tag<reduction_kind::sum> sum{};    ///< Integers wrap around.
inline constexpr reduction_tag<reduction_kind::prod> prod{};  ///< Integers wrap around.
inline constexpr reduction_tag<reduction_kind::min> min{};    ///< The least.
inline constexpr reduction_tag<reduction_kind::max> max{};    ///< The greatest.
inline constexpr reduction_tag<reduction_kind::avg> avg{};    ///< Integers round towards zero.

/// A reduction chosen at run time. One that makes no sense for the type is a usage_error.
class reduction {
 public:
  /// From `sum`, `prod`, `min`, `max` or `avg`.
  template <reduction_kind Kind>
  constexpr reduction(reduction_tag<Kind> /*tag*/) noexcept : kind_(Kind) {
    static_assert(Kind != reduction_kind::premul_sum && Kind != reduction_kind::none,
                  "ncclpp: this kind of reduction has no tag");
  }

  /// From NCCL's ncclSum, ncclProd, ncclMin, ncclMax or ncclAvg. Throws usage_error for any other.
  explicit reduction(ncclRedOp_t op, call_site where = call_site::current())
      : kind_(static_cast<reduction_kind>(op)) {
    if (static_cast<unsigned>(op) <= static_cast<unsigned>(ncclAvg)) return;
    detail::refuse({"reduction", where}, static_cast<int>(op),
                   " is not one of NCCL's own reductions");
  }

  /// Which one it is.
  [[nodiscard]] constexpr reduction_kind kind() const noexcept { return kind_; }

 private:
  friend detail::access;

  struct scaling {
    detail::factor factor;
    datatype type = datatype::uint8;
    int location = detail::anywhere;
  };

  template <class T>
  friend class premul_sum;
  explicit reduction(const scaling& state) noexcept
      : kind_(reduction_kind::premul_sum), state_(state) {}

  reduction_kind kind_;
  scaling state_;
};

/// A sum in which each rank first multiplies its input by a factor of its own, whose type must be
/// the element's: `comm.all_reduce(x, premul_sum{0.25f})`. A plain value, tied to no communicator.
template <class T>
class premul_sum : public reduction {
  static_assert(datatype_traits<T>::lanes == 1 &&
                    detail::allows(datatype_traits<T>::reductions, reduction_kind::premul_sum),
                "ncclpp: the factor of a premul_sum must be one of NCCL's number types");

 public:
  /// With a factor that the host knows.
  explicit premul_sum(T factor) noexcept : reduction(make(&factor, sizeof factor, false, -1)) {}

  /// With a factor that the GPU reads when the call runs. Throws size_error unless there is
  /// exactly one. NCCL loads up to the next multiple of 8 bytes, and ignores the rest.
  explicit premul_sum(device_span<const T> factor, call_site where = call_site::current())
      : reduction(make(address(factor, where).bytes, 8, true, detail::access::location(factor))) {}

 private:
  static scaling make(const void* bytes, std::size_t size, bool on_device, int location) noexcept {
    scaling made{{{}, on_device}, datatype_of<T>, location};
    std::memcpy(made.factor.bytes, bytes, size);
    return made;
  }

  static detail::factor address(device_span<const T> factor, call_site where) {
    if (factor.size() != 1) {
      detail::refuse<size_error>({"premul_sum", where}, "needs one factor, not ", factor.size());
    }
    detail::factor made;
    const void* const pointer = factor.data();
    std::memcpy(made.bytes, &pointer, sizeof pointer);
    return made;
  }
};

/// \cond
template <class B, detail::if_buffer<B> = 0>
premul_sum(B&&) -> premul_sum<detail::element_of<B>>;
/// \endcond

namespace detail {

/// Constrains a template parameter to reductions.
template <class Op>
using if_reduction = std::enable_if_t<std::is_convertible_v<Op, reduction>, int>;

template <class T>
constexpr void check_reduction(const reduction* /*op*/) noexcept {
  static_assert(std::is_same_v<T, any_element> || datatype_traits<T>::reductions != reducible::none,
                "ncclpp: NCCL cannot reduce this element type; specialise ncclpp::datatype_traits "
                "if it is made of one that NCCL can");
}

template <class T, reduction_kind Kind>
constexpr void check_reduction(const reduction_tag<Kind>* /*op*/) noexcept {
  check_reduction<T>(static_cast<const reduction*>(nullptr));
  constexpr reducible allowed = datatype_traits<T>::reductions;
  static_assert(allowed == reducible::none || allows(allowed, Kind),
                "ncclpp: this reduction makes no sense for the element type");
}

template <class T, class Factor>
constexpr void check_reduction(const premul_sum<Factor>* /*op*/) noexcept {
  check_reduction<T>(static_cast<const reduction_tag<reduction_kind::premul_sum>*>(nullptr));
  static_assert(std::is_same_v<T, any_element> || datatype_of<T> == datatype_of<Factor>,
                "ncclpp: the factor of a premul_sum must have the element's type");
}

/// All that can be checked of a reducing call as it compiles.
template <class In, class Out, class Op>
constexpr void check_reducing_call() noexcept {
  check_input_and_output<In, Out>();
  check_reduction<element_of<In>>(static_cast<const Op*>(nullptr));
  check_reduction<element_of<Out>>(static_cast<const Op*>(nullptr));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
