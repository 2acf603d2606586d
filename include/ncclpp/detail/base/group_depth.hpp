#pragma once

/// \file
/// Tells whether the calling thread is between an ncclGroupStart and its ncclGroupEnd.
///
/// No function of NCCL's reveals that, but NCCL counts the depth in a thread-local `int`. That is
/// found by experiment: it is the one that follows two starts and two ends. It is only ever read.

#include <ncclpp/detail/base/process.hpp>

#include <link.h>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The calling thread's thread-local variables of one loaded program or library.
struct thread_local_block {
  std::size_t module = 0;
  const int* words = nullptr;  ///< Null if there is no such block.
  std::size_t count = 0;

  /// The block with the lowest module id from `lowest` on.
  NCCLPP_COLD static thread_local_block from(std::size_t lowest) noexcept {
    struct search {
      std::size_t lowest;
      thread_local_block best;
    } state{lowest, {}};
    const auto visit = [](dl_phdr_info* info, std::size_t /*size*/, void* argument) {
      auto& [least, best] = *static_cast<search*>(argument);
      const std::size_t id = info->dlpi_tls_modid;
      if (id < least || info->dlpi_tls_data == nullptr) return 0;
      if (best.words != nullptr && best.module < id) return 0;
      for (const auto& segment : array_view<const ElfW(Phdr)>{info->dlpi_phdr, info->dlpi_phnum}) {
        if (segment.p_type != PT_TLS || segment.p_align < alignof(int)) continue;
        best = {id, static_cast<const int*>(info->dlpi_tls_data), segment.p_memsz / sizeof(int)};
      }
      return 0;
    };
    dl_iterate_phdr(visit, &state);
    return state.best;
  }
};

/// The module's id in the upper half, and the index in its block in the lower. 0 if not known.
NCCLPP_SHARED inline std::atomic<std::uint64_t> group_depth_place{0};

/// The index of the word of `block` that counts open groups, or -1. Nothing if NCCL fails.
NCCLPP_COLD inline std::optional<int> index_of_group_depth(const nccl_table& nccl,
                                                           const thread_local_block& block) {
  const lean_vector<int> before(block.words, block.words + block.count);
  lean_vector<int> matches(block.count);
  int depth = 0;
  for (const int step : {1, 1, -1, -1}) {
    if ((step > 0 ? nccl.ncclGroupStart() : nccl.ncclGroupEnd()) != ncclSuccess) {
      for (depth -= step < 0 ? 1 : 0; depth > 0; --depth) (void)nccl.ncclGroupEnd();
      return std::nullopt;
    }
    depth += step;
    for (std::size_t i = 0; i < block.count; ++i) {
      if (std::int64_t{block.words[i]} - before[i] == depth) ++matches[i];
    }
  }
  int found = static_cast<int>(block.count) - 1;
  while (found >= 0 && matches[static_cast<std::size_t>(found)] != 4) --found;
  return found;
}

/// Whoever makes a communicator calls this. It searches once in a process.
NCCLPP_COLD inline void find_group_depth(const nccl_table& nccl) {
  static std::atomic<bool> searched{false};
  if (searched || group_depth_place != 0) return;
  // A library's block is made when the thread first uses it.
  if (nccl.ncclGroupStart() != ncclSuccess || nccl.ncclGroupEnd() != ncclSuccess) return;
  std::uint64_t place = 0;
  // The last match counts, because the program comes first, and an `Api` may count its own groups.
  for (auto block = thread_local_block::from(1); block.words != nullptr;
       block = thread_local_block::from(block.module + 1)) {
    const std::optional<int> index = index_of_group_depth(nccl, block);
    if (!index) return;
    if (*index >= 0) place = std::uint64_t{block.module} << 32U | static_cast<unsigned>(*index);
  }
  if (place != 0) group_depth_place = place;
  searched = true;
}

/// The calling thread's depth. It is 0 for a thread that has never called NCCL, and if not known.
inline int group_depth() noexcept {
  if (current_thread.group_depth != nullptr) return *current_thread.group_depth;
  const std::uint64_t place = group_depth_place;
  if (place == 0) return 0;
  const thread_local_block block = thread_local_block::from(place >> 32U);
  if (block.module != place >> 32U) return 0;
  current_thread.group_depth = block.words + (place & 0xffffffffU);
  return *current_thread.group_depth;
}

/// Whether the program has an ncclGroupStart of its own open. Not for the end of a `group`, once
/// that has ended its own.
inline bool in_raw_group() noexcept {
  return group_depth() > (current_thread.group != nullptr ? 1 : 0);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
