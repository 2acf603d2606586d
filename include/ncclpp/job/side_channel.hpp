#pragma once

/// \file
/// Keeps the side_channel_bench example of release 0.1 compiling.

#include <ncclpp/detail/net/socket_transport.hpp>
