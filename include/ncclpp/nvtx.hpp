#pragma once

/// \file
/// Shows ncclpp's calls in Nsight Systems. Needs the NVTX 3 headers, which come with the CUDA
/// Toolkit, and no library.

#include <ncclpp/options.hpp>

#include <nvtx3/nvToolsExt.h>

#include <new>

NCCLPP_BEGIN_NAMESPACE

/// For options::tracer: an NVTX range around each call or group, named as errors name the call.
inline call_tracer nvtx_tracer() noexcept {
  const auto begin = [](const call_record& call, void*) noexcept {
    try {
      nvtxRangePushA(to_string(call).c_str());
    } catch (const std::bad_alloc&) {
      nvtxRangePushA(name_of(call.kind));
    }
  };
  return {begin, [](const call_record&, void*) noexcept { nvtxRangePop(); }};
}

NCCLPP_END_NAMESPACE
