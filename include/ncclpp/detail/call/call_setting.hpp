#pragma once

/// \file
/// The form in which ranks compare a call_config. Each field that is set becomes a call of kind
/// `setting`, which their logs have in front of the collective.

#include <ncclpp/detail/base/text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Ranks send each other the value.
enum class config_field : std::uint32_t {
  min_ctas = 0,
  max_ctas = 1,
  nvls_ctas = 2,
  cga_cluster_size = 3,
  cta_policy = 4,
  algorithms = 5,  ///< Its value is a hash of the text.
  force_algorithms = 6,
};

struct call_setting {
  config_field field;
  int value;

  /// For call_record::count. It sorts by field.
  [[nodiscard]] constexpr std::size_t packed() const noexcept {
    return static_cast<std::size_t>(field) << 32U | static_cast<std::uint32_t>(value);
  }

  static constexpr call_setting unpack(std::uint64_t count) noexcept {
    return {static_cast<config_field>(count >> 32U), static_cast<int>(count & 0x7fffffffU)};
  }

  [[nodiscard]] constexpr const char* name() const noexcept {
    switch (field) {
      case config_field::min_ctas: return "min_ctas";
      case config_field::max_ctas: return "max_ctas";
      case config_field::nvls_ctas: return "nvls_ctas";
      case config_field::cga_cluster_size: return "cga_cluster_size";
      case config_field::cta_policy: return "cta_policy";
      case config_field::algorithms: return "algorithms";
      case config_field::force_algorithms: return "force_algorithms";
    }
    return "unknown";
  }

  /// "max_ctas = 4"
  [[nodiscard]] NCCLPP_COLD std::string in_words() const {
    return text(name(), field == config_field::algorithms ? " with hash " : " = ", value);
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
