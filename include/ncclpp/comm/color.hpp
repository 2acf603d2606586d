#pragma once

#include <ncclpp/core/config.hpp>

#include <nccl.h>

NCCLPP_BEGIN_NAMESPACE

/// The colour of a rank that takes part in a split and joins no child.
inline constexpr int no_color = NCCL_SPLIT_NOCOLOR;

NCCLPP_END_NAMESPACE
