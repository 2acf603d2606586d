#pragma once

/// \file
/// Small general-purpose types that C++17 lacks.

#include <ncclpp/detail/base/config.hpp>
#include <ncclpp/detail/base/lean_vector.hpp>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The one friend of the public classes, through which the library reaches their private parts.
struct access {
  template <class T, class... Args>
  static T construct(Args&&... args) {
    return T(std::forward<Args>(args)...);
  }

  template <class Result, class Make>
  static Result attempt(Make&& make) {
    return Result::of(std::forward<Make>(make));
  }

  template <class T>
  static auto state(T& object) noexcept -> decltype((object.state_)) {
    return object.state_;
  }

  template <class T>
  static auto location(const T& buffer) noexcept -> decltype(buffer.location_) {
    return buffer.location_;
  }
};

/// Runs a function when the scope ends.
template <class Function>
class at_scope_exit {
 public:
  explicit at_scope_exit(Function function) : function_(std::move(function)) {}
  at_scope_exit(const at_scope_exit&) = delete;
  at_scope_exit& operator=(const at_scope_exit&) = delete;
  ~at_scope_exit() { function_(); }

 private:
  Function function_;
};

template <class Signature>
class function_ref;

/// Refers to a lambda for the length of a call, so that the function called need not be a template.
template <class Result, class... Args>
class function_ref<Result(Args...)> {
 public:
  template <class Lambda, std::enable_if_t<!std::is_same_v<Lambda, function_ref>, int> = 0>
  function_ref(const Lambda& lambda) noexcept : lambda_(&lambda), call_(call<Lambda>) {}

  Result operator()(Args... args) const { return call_(lambda_, args...); }

 private:
  template <class Lambda>
  static Result call(const void* lambda, Args... args) {
    return (*static_cast<const Lambda*>(lambda))(args...);
  }

  const void* lambda_;
  Result (*call_)(const void*, Args...);
};

/// Consecutive objects that somebody else owns.
template <class T>
struct array_view {
  T* first = nullptr;
  T* limit = nullptr;  ///< One past the last.

  array_view() = default;
  array_view(T* data, std::size_t count) noexcept : first(data), limit(data + count) {}
  array_view(T* from, T* to) noexcept : first(from), limit(to) {}

  [[nodiscard]] T* begin() const noexcept { return first; }
  [[nodiscard]] T* end() const noexcept { return limit; }
  [[nodiscard]] std::size_t size() const noexcept {
    return static_cast<std::size_t>(limit - first);
  }
};

struct range_list;

/// The addresses from `begin` up to, but not including, `end`.
///
/// In a memory_access it can instead refer to a range_list, so that a call on many tensors is no
/// larger than any other. parts() and intersect() take either form, and overlaps() only the first.
struct byte_range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  byte_range() = default;
  byte_range(const void* data, std::size_t bytes) noexcept
      : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes) {}
  explicit byte_range(const range_list& list) noexcept
      : begin(reinterpret_cast<std::uintptr_t>(&list)) {}

  [[nodiscard]] const range_list* list() const noexcept {
    return end == 0 ? reinterpret_cast<const range_list*>(begin) : nullptr;
  }

  /// The plain ranges that it stands for, none of which is empty.
  [[nodiscard]] array_view<const byte_range> parts() const noexcept;

  [[nodiscard]] bool overlaps(byte_range other) const noexcept {
    return begin < other.end && other.begin < end && begin < end && other.begin < other.end;
  }

  bool operator==(byte_range other) const noexcept {
    return begin == other.begin && end == other.end;
  }
};

/// Ranges that are in order of address, and do not overlap.
struct range_list {
  array_view<const byte_range> ranges;
};

inline array_view<const byte_range> byte_range::parts() const noexcept {
  return list() != nullptr ? list()->ranges : array_view<const byte_range>{this, begin != end};
}

[[gnu::noinline]] inline bool intersect(byte_range one, byte_range other) noexcept {
  array_view<const byte_range> a = one.parts();
  array_view<const byte_range> b = other.parts();
  while (a.size() != 0 && b.size() != 0) {
    if (a.first->overlaps(*b.first)) return true;
    ++(a.first->end < b.first->end ? a : b).first;
  }
  return false;
}

/// The memory that a call or a copy uses.
struct memory_access {
  byte_range read;
  byte_range written;

  /// Whether the result depends on which of the two runs first.
  [[nodiscard]] bool conflicts(const memory_access& other) const noexcept {
    return intersect(written, other.read) || intersect(written, other.written) ||
           intersect(read, other.written);
  }
};

/// Combines a hash with one more value.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) noexcept {
  // Otherwise a small seed and the value could trade bits, and mix(1, 2) would equal mix(2, 1).
  const std::uint64_t spread = seed * 0xD6E8FEB86659FD93ULL;
  const std::uint64_t product = (spread ^ (spread >> 29U) ^ value) * 0x9E3779B97F4A7C15ULL;
  return (product ^ (product >> 32U)) + 1;
}

/// Equal for equal text in every process, which std::hash does not promise.
inline std::uint64_t hash_of(std::string_view words) noexcept {
  std::uint64_t hash = 0;
  for (const char letter : words) hash = mix(hash, static_cast<unsigned char>(letter));
  return hash;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
