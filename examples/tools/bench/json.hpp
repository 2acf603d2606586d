#pragma once

#include "statistics.hpp"

#include <nlohmann/json.hpp>

#include <optional>
#include <string>

namespace bench {

using json = nlohmann::ordered_json;

inline void to_json(json& made, const spread& s) {
  made = {{"q1", s.low}, {"median", s.median}, {"q3", s.high}};
}

/// ASCII, with a line for each value. A byte that is not UTF-8 becomes U+FFFD.
inline std::string text_of(const json& value) {
  return value.dump(0, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
}

}  // namespace bench

/// An empty optional is null.
template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(bench::json& made, const std::optional<T>& maybe) {
    if (maybe) made = *maybe;
  }
};
