#pragma once

/// \file
/// The arenas and windows of a communicator. NCCL's kernels find a peer's part of such memory at
/// the offset of their own, and never check that, so the ranks compare their offsets.

#include <ncclpp/detail/call/pending_call.hpp>

#include <atomic>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The memory of one arena or window.
struct memory_region {
  byte_range range;
  std::uint32_t number = 0;            ///< From 1, in the order of making, so equal on all ranks.
  array_view<const std::size_t> ends;  ///< The offset at which each allocation ends, ascending.
  bool takes_puts = false;             ///< It is a `window`, to which other ranks may write.
  memory_region* next = nullptr;

  /// A noted_call::place for an address in it.
  [[nodiscard]] std::uint32_t place_of(std::uintptr_t address) const noexcept {
    return static_cast<std::uint32_t>(mix(mix(0, number), address - range.begin));
  }
};

/// Lists the regions, which their owners keep alive meanwhile.
struct region_list {
  std::mutex mutex;  ///< Guards the list and its regions. Nothing is locked under it.
  std::atomic<memory_region*> first{nullptr};
  std::uint32_t made = 0;

  /// The region that holds all of `memory`, or null. The caller holds the mutex.
  [[nodiscard]] const memory_region* find(byte_range memory) const noexcept {
    const memory_region* each = memory.begin != memory.end ? first.load() : nullptr;
    while (each != nullptr && (memory.begin < each->range.begin || memory.end > each->range.end)) {
      each = each->next;
    }
    return each;
  }

  void append_to(lean_vector<byte_range>& ranges) {
    const std::lock_guard lock{mutex};
    for (const memory_region* each = first; each != nullptr; each = each->next) {
      ranges.push_back(each->range);
    }
  }

  /// Sets noted_call::place, in the calls whose kernels reach into a peer's buffer.
  NCCLPP_COLD void set_place(queued_call& call) noexcept {
    const bool both = call.kind == call_kind::all_reduce || call.kind == call_kind::all_to_all;
    const bool gathers = call.kind == call_kind::all_gather;
    if (!both && !gathers && call.kind != call_kind::reduce_scatter) return;
    const std::lock_guard lock{mutex};
    // In place, the smaller buffer lies at another offset on each rank.
    const auto place = [this](byte_range memory, bool offset_counts) -> std::uint32_t {
      const memory_region* const region = find(memory);
      return region == nullptr ? 0 : offset_counts ? region->place_of(memory.begin) : 1;
    };
    call.place =
        place(call.memory.read, !gathers) + 3 * place(call.memory.written, both || gathers);
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
