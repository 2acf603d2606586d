#pragma once

#include "statistics.hpp"

#include <nlohmann/json.hpp>

#include <optional>

namespace bench {

using json = nlohmann::ordered_json;

inline void to_json(json& made, const spread& s) {
  made = {{"q1", s.low}, {"median", s.median}, {"q3", s.high}};
}

}  // namespace bench

/// An empty optional is null.
template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(bench::json& made, const std::optional<T>& maybe) {
    if (maybe) made = *maybe;
  }
};
