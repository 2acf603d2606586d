// Says how a call ended, in a form that a test can compare and print.
#pragma once

#include <chrono>
#include <ncclpp/ncclpp.hpp>
#include <string>
#include <support/library.hpp>
#include <support/support.hpp>
#include <vector>

namespace nc = ncclpp;

namespace runtime_test {

using namespace std::chrono_literals;
using std::chrono::milliseconds;
using support::ample;
using support::clock;
using support::free_memory;
using support::patient;
using floats = std::vector<float>;

/// How long after its deadline an error may come.
constexpr milliseconds allowed_lateness = 500ms;
/// How long teardown may take, whatever is stuck.
constexpr milliseconds allowed_teardown = 5s;

inline milliseconds between(clock::time_point from, clock::time_point to) {
  return std::chrono::duration_cast<milliseconds>(to - from);
}

/// The most derived class of the error that these tests tell apart.
inline std::string class_of(const nc::error& e) {
  if (dynamic_cast<const nc::timeout_error*>(&e) != nullptr) return "timeout_error";
  if (dynamic_cast<const nc::aborted_error*>(&e) != nullptr) return "aborted_error";
  if (dynamic_cast<const nc::peer_lost_error*>(&e) != nullptr) return "peer_lost_error";
  if (dynamic_cast<const nc::call_mismatch_error*>(&e) != nullptr) return "call_mismatch_error";
  if (dynamic_cast<const nc::transport_error*>(&e) != nullptr) return "transport_error";
  if (dynamic_cast<const nc::device_fault_error*>(&e) != nullptr) return "device_fault_error";
  if (dynamic_cast<const nc::cuda_error*>(&e) != nullptr) return "cuda_error";
  if (dynamic_cast<const nc::nccl_error*>(&e) != nullptr) return "nccl_error";
  if (dynamic_cast<const nc::usage_error*>(&e) != nullptr) return "usage_error";
  return "error";
}

struct ending {
  std::string type = "success";  ///< Or the class of the error.
  std::string message;
  clock::time_point started = clock::now();
  clock::time_point ended;

  milliseconds took() const { return between(started, ended); }
};

/// Runs `body`. Anything thrown that is not one of ncclpp's errors passes through.
template <class Body>
ending ending_of(Body&& body) {
  ending result;
  try {
    body();
  } catch (const nc::error& e) {
    result.type = class_of(e);
    result.message = e.what();
  }
  result.ended = clock::now();
  return result;
}

}  // namespace runtime_test
