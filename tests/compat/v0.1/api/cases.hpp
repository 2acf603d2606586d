#pragma once

// A small test runner of its own, so that these programs depend on nothing that may change.

#include <ncclpp/ncclpp.hpp>
#include <ncclpp/sim.hpp>

#include <chrono>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runner.hpp"

namespace nc = ncclpp;
namespace sim = ncclpp::sim;
using namespace std::chrono_literals;
using ints = std::vector<int>;

inline constexpr nc::device gpu0{0};
inline constexpr nc::device gpu1{1};
inline constexpr nc::call_site elsewhere{"elsewhere.cpp", 7};

// A case that runs twice: with `where...` empty, and with it an explicit call_site.
#define CASE_WITH_SITE(name)                       \
  template <class... Where>                        \
  static void name##_at(Where... where);           \
  CASE(name) { name##_at(); }                      \
  CASE(name##_with_site) { name##_at(elsewhere); } \
  template <class... Where>                        \
  static void name##_at(Where... where)

// The statement throws that type, or one derived from it.
#define CHECK_THROWS(type, ...) CHECK(throws<type>([&] { (void)(__VA_ARGS__); }))
#define HAS_TYPE(type, ...) static_assert(std::is_same_v<type, decltype(__VA_ARGS__)>)
#define NOTHROW(...) static_assert(noexcept(__VA_ARGS__))

template <class Error, class Body>
bool throws(const Body& body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  }
  return false;
}

template <class T>
inline constexpr bool move_only =
    std::is_nothrow_move_constructible_v<T>&& std::is_nothrow_move_assignable_v<T>&&
        std::is_nothrow_destructible_v<T> &&
    !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T>;

template <class T>
inline constexpr bool copyable = std::is_copy_constructible_v<T>&& std::is_copy_assignable_v<T>;

template <class To, class From>
inline constexpr bool only_explicitly =
    std::is_constructible_v<To, From> && !std::is_convertible_v<From, To>;

constexpr bool same(std::string_view a, std::string_view b) { return a == b; }

constexpr bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Options under which an expected failure is not logged, and an unexpected hang ends.
inline nc::options quiet() {
  nc::options settings;
  settings.timeout = settings.connect_timeout = 30s;
  settings.on_failure = [](const nc::error&) {};
  return settings;
}
