#pragma once

#include <functional>
#include <string>

/// What a shared library does with its own copy of the single header. None of ncclpp's types cross.
struct library {
  int major_version;
  /// Sends the log to `*messages`.
  void (*log_to)(std::string* messages);
  void (*log)(const std::string& message);
  void (*group)(const std::function<void()>& body);
  /// Whether its ncclpp refuses to wait, as it does inside a group.
  bool (*sees_open_group)();
  void (*throw_usage_error)();
  /// Whether `body` throws an ncclpp::error. Other exceptions pass through.
  bool (*catches)(void (*body)());
  /// Makes a team of two GPUs, calls `meanwhile`, and returns the sum of 1 and 2 over the team.
  int (*sum_on_a_team)(const std::function<void()>& meanwhile);
};
