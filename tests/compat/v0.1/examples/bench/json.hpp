#pragma once

#include "statistics.hpp"

#include <ncclpp/core/json_string.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace bench {

/// The text of a JSON value. The default is null.
class json {
 public:
  using member = std::pair<std::string_view, json>;

  json() = default;
  json(const char* text) : json(std::string{text}) {}
  json(const std::string& text) : text_{ncclpp::detail::json_string(text)} {}
  json(double number) : text_{std::isfinite(number) ? fmt::format("{:.6g}", number) : "null"} {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  json(Integer number) : text_{fmt::format("{}", number)} {}
  json(const spread& s) : json(object({{"q1", s.low}, {"median", s.median}, {"q3", s.high}})) {}
  template <class T>
  json(const std::optional<T>& maybe) : json(maybe ? json(*maybe) : json()) {}
  template <class T>
  json(const std::vector<T>& items) {
    std::vector<std::string> parts;
    parts.reserve(items.size());
    for (const T& item : items) parts.push_back(json(item).text_);
    text_ = fmt::format("[{}]", fmt::join(parts, ",\n"));
  }

  static json object(std::initializer_list<member> members) {
    std::vector<std::string> parts;
    for (const auto& [key, value] : members) {
      parts.push_back(fmt::format("\"{}\": {}", key, value.text_));
    }
    json made;
    made.text_ = fmt::format("{{{}}}", fmt::join(parts, ", "));
    return made;
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

}  // namespace bench
