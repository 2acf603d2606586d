#pragma once

#include <functional>
#include <map>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/team.hpp>
#include <string>

/// What each of two shared libraries does with its own copy of ncclpp's code.
struct library {
  std::map<std::string, std::size_t> (*layouts)();
  ncclpp::team (*make_team)();
  void (*group)(const std::function<void()>& body);
  void (*sum)(const ncclpp::communicator& comm, ncclpp::device_span<int> data);
  int (*read)(ncclpp::device_span<int> data, ncclpp::stream_ref stream);
  /// Runs `body`, and names the type of error that it threw.
  std::string (*catch_from)(const std::function<void()>& body);
};

[[gnu::visibility("default")]] const library& first_library();
[[gnu::visibility("default")]] const library& second_library();
