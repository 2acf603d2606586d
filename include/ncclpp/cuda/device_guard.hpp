#pragma once

#include <ncclpp/detail/cuda/device_scope.hpp>

NCCLPP_BEGIN_NAMESPACE

/// Makes a GPU current on this thread until the end of the scope. Restoring makes no context on a
/// GPU that the thread had not used.
template <class Api = linked_api>
class basic_device_guard {
 public:
  /// Throws usage_error if there is no such GPU, and cuda_error.
  explicit basic_device_guard(device target, call_site where = call_site::current())
      : scope_(detail::cuda_of<Api>, target, {"device_guard", where, -1, target.index()}) {}

  basic_device_guard(const basic_device_guard&) = delete;
  basic_device_guard& operator=(const basic_device_guard&) = delete;

  /// Restores the GPU even if the scope chose another with cudaSetDevice.
  ~basic_device_guard() { scope_.resync(); }

 private:
  detail::device_scope scope_;
};

/// basic_device_guard for the linked libraries.
using device_guard = basic_device_guard<>;

NCCLPP_END_NAMESPACE
