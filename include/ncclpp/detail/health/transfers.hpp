#pragma once

/// \file
/// Moves data within each GPU, between each pair and through NCCL, and checks what arrives.
/// Each saves its result before it frees anything, as freeing waits for any stuck work on the GPU.

#include <ncclpp/cuda/peer_access.hpp>
#include <ncclpp/detail/health/probe_threads.hpp>
#include <ncclpp/detail/health/query_cuda.hpp>
#include <ncclpp/detail/health/wording.hpp>
#include <ncclpp/health/device.hpp>
#include <ncclpp/team.hpp>

#include <fmt/format.h>

#include <array>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

using words = std::vector<std::uint32_t>;
using word_buffer = device_buffer<std::uint32_t, loaded_api>;

inline constexpr std::size_t test_words = std::size_t{1} << 18;
inline constexpr std::size_t test_bytes = test_words * sizeof(std::uint32_t);

// Differs by position and by seed, so that stale, shifted or misrouted data does not match.
inline words pattern(int seed) {
  words data(test_words);
  auto state = static_cast<std::uint32_t>(seed) * 0x9e3779b9U;
  for (std::uint32_t& word : data) word = state = state * 1664525U + 1013904223U;
  return data;
}

inline probe compare(const words& got, const words& expected) {
  if (got == expected) return passed();
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] != expected[i] && wrong++ == 0) first = i;
  }
  return {outcome::corrupt, fmt::format("{} of {} words wrong; word {} is {:08x}, not {:08x}",
                                        wrong, got.size(), first, got[first], expected[first])};
}

inline void verify_copy(device from, device to, probe& state, const checkpoint& save) try {
  begin_step(state, "allocating", save);
  const words sent = pattern(from.index() * 256 + to.index());
  const word_buffer origin(from, sent);
  word_buffer target(to, words(test_words));
  const basic_stream<loaded_api> writer{from};
  const basic_stream<loaded_api> reader{to};

  begin_step(state, fmt::format("copying {} MiB", test_bytes >> 20), save);
  throw_on_error(cudaSetDevice(from.index()));
  throw_on_error(from == to ? cudaMemcpyAsync(target.data(), origin.data(), test_bytes,
                                              cudaMemcpyDeviceToDevice, writer.native())
                            : cudaMemcpyPeerAsync(target.data(), to.index(), origin.data(),
                                                  from.index(), test_bytes, writer.native()));
  writer.synchronize();
  state = compare(target.to_host(reader), sent);
  save();
} catch (...) {
  state = result_of_exception(state);
}

inline void verify_gpu(gpu_info& gpu, const checkpoint& save) try {
  const device self{*gpu.cuda_device};
  begin_step(gpu.copy, "making a context", save);
  std::size_t free = 0;
  std::size_t total = 0;
  throw_on_error(cudaSetDevice(self.index()));
  throw_on_error(cudaMemGetInfo(&free, &total));
  if (!gpu.memory_used) gpu.memory_used = total - free;

  verify_copy(self, self, gpu.copy, save);
  // Timing a GPU that a job is using would disturb both.
  if (gpu.copy.bad() || free < 3 * gibibyte || *gpu.memory_used > 2 * gibibyte) return;
  begin_step(gpu.copy, "timing copies", save);
  gpu.copy_bandwidth = measure_copy_bandwidth<loaded_api>(self, gibibyte);
  gpu.copy = passed();
} catch (...) {
  gpu.copy = result_of_exception(gpu.copy);
}

// One thread tests both directions, because a copy may use the peer access of either GPU.
struct gpu_pair {
  std::array<int, 2> devices;
  std::array<link_info, 2> directions;
};

inline void query_peer_access(gpu_pair& pair, const checkpoint& save) {
  begin_step(pair.directions[0].copy, "cudaDeviceCanAccessPeer", save);
  for (std::size_t direction = 0; direction < 2; ++direction) {
    int able = 0;
    if (cudaDeviceCanAccessPeer(&able, pair.devices[direction], pair.devices[1 - direction]) ==
        cudaSuccess) {
      pair.directions[direction].peer_access = able != 0;
    }
  }
  pair.directions[0].copy = {};
}

inline void verify_pair(gpu_pair& pair, const checkpoint& save) {
  const std::array<device, 2> ends{device{pair.devices[0]}, device{pair.devices[1]}};
  probe& first = pair.directions[0].copy;
  std::array<std::optional<basic_peer_access<loaded_api>>, 2> access;
  try {
    begin_step(first, "enabling peer access", save);
    throw_on_error(cudaSetDevice(ends[0].index()));
    access[0].emplace(ends[0], ends[1], on_exit::restore);
    access[1].emplace(ends[1], ends[0], on_exit::restore);
  } catch (...) {
    first = result_of_exception(first);
    // Without a switch, a GPU takes eight peers at a time; the copy then goes through the host.
    if (first.code != cudaErrorTooManyPeers) return;
    for (link_info& direction : pair.directions) direction.peer_access = false;
  }
  verify_copy(ends[0], ends[1], first, save);
  verify_copy(ends[1], ends[0], pair.directions[1].copy, save);
  save();
}

inline void verify_all_reduce(const std::vector<int>& devices, std::chrono::milliseconds limit,
                              probe& state, const checkpoint& save) try {
  begin_step(state, "starting NCCL", save);
  throw_on_error(cudaSetDevice(devices.front()));
  ncclpp::options settings;
  settings.timeout = settings.connect_timeout = limit;
  settings.on_failure = [](const error&) {};  // it goes into the report
  std::vector<word_buffer> data;
  basic_team<loaded_api> members{devices, settings};

  words expected(test_words);
  for (auto& comm : members) {
    const words input = pattern(comm.rank());
    for (std::size_t i = 0; i < test_words; ++i) expected[i] += input[i];
    data.emplace_back(comm.device(), input);
  }
  begin_step(state, fmt::format("summing {} MiB", test_bytes >> 20), save);
  const auto buffer = [&](const auto& comm) -> word_buffer& {
    return data[static_cast<std::size_t>(comm.rank())];
  };
  group<loaded_api>([&] {
    for (auto& comm : members) comm.all_reduce(buffer(comm), sum);
  });
  members.wait();

  probe result = passed();
  for (auto& comm : members) {
    if (!result.bad()) result = compare(buffer(comm).to_host(comm.stream()), expected);
  }
  state = result;
  save();
} catch (...) {
  state = result_of_exception(state);
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
