#pragma once

#include <ncclpp/core/config.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// CUDA's id of a stream. Unlike a handle, it is never reused.
using stream_id = unsigned long long;
inline constexpr stream_id unknown_stream = ~stream_id{0};

}  // namespace detail
NCCLPP_END_NAMESPACE
