#pragma once

#include <ncclpp/core/timeout.hpp>

#include <cstdlib>
#include <string>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE std::optional<milliseconds> parse_duration(std::string_view raw) {
  raw = trimmed(raw);
  double value = 0;
  double scale = 1;
  bool fraction = false;
  for (; !raw.empty(); raw.remove_prefix(1)) {
    if (raw.front() == '.' && !fraction) {
      fraction = true;
    } else if (raw.front() >= '0' && raw.front() <= '9') {
      value = value * 10 + (raw.front() - '0');
      if (fraction) scale *= 10;
    } else {
      break;
    }
  }
  std::string unit{trimmed(raw)};
  for (char& letter : unit) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  const double unit_ms = unit.empty() || unit == "s" ? 1e3 : unit == "min" ? 6e4 : unit == "ms";
  const double total = value * unit_ms / scale;
  if (!(total >= 1)) return std::nullopt;  // no digits, no such unit, or zero
  return total < 1e15 ? milliseconds{static_cast<milliseconds::rep>(total)} : no_timeout;
}

/// The default for a deadline, or nothing if the variable holds nonsense.
inline std::optional<milliseconds> timeout_from(const char* variable) {
  const char* const value = std::getenv(variable);
  if (value == nullptr || trimmed(value).empty()) return std::chrono::minutes{10};
  return parse_duration(value);
}

NCCLPP_INLINE milliseconds default_timeout(const char* variable) {
  return timeout_from(variable).value_or(std::chrono::minutes{10});
}

NCCLPP_INLINE void check_timeout_variables(const error_context& context) {
  for (const char* variable : {"NCCLPP_TIMEOUT", "NCCLPP_CONNECT_TIMEOUT"}) {
    if (timeout_from(variable)) continue;
    refuse(context, variable, " is \"", trimmed(std::getenv(variable)),
           "\", which is not a positive duration such as 90, 90s, 1.5min or 500ms");
  }
}

NCCLPP_INLINE void check_timeout(milliseconds limit, const error_context& context,
                                 const char* name) {
  if (limit > milliseconds::zero()) return;
  refuse(context, name, " must be positive, and is ", limit,
         ". Use ncclpp::no_timeout to turn it off");
}

}  // namespace detail
NCCLPP_END_NAMESPACE
