#pragma once

#include <ncclpp/core/config.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct comm_state;

/// All that a communicator's class holds, and knows nothing of.
using shared_state = std::shared_ptr<comm_state>;

}  // namespace detail
NCCLPP_END_NAMESPACE
