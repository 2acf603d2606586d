#pragma once

/// \file
/// All of ncclpp that needs only CUDA and NCCL. The opt-in headers are fmt.hpp, health.hpp, mpi.hpp
/// and nvtx.hpp.

#include <ncclpp/core/errors.hpp>
#include <ncclpp/core/loaded_api.hpp>
#include <ncclpp/core/log.hpp>
#include <ncclpp/core/version.hpp>

#include <ncclpp/cuda/any_span.hpp>
#include <ncclpp/cuda/copy.hpp>
#include <ncclpp/cuda/device.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/device_guard.hpp>
#include <ncclpp/cuda/device_span.hpp>
#include <ncclpp/cuda/event.hpp>
#include <ncclpp/cuda/graph.hpp>
#include <ncclpp/cuda/peer_access.hpp>
#include <ncclpp/cuda/pinned_buffer.hpp>
#include <ncclpp/cuda/stream.hpp>

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/comm/communicator_ref.hpp>
#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/team.hpp>

#include <ncclpp/job/connect.hpp>
#include <ncclpp/job/recover.hpp>
