#pragma once

#include <ncclpp/core/config.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The factor of a pre-multiplied sum: its bytes, or its address on the GPU.
struct factor {
  alignas(8) unsigned char bytes[8] = {};
  bool on_device = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
