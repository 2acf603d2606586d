#pragma once

#include <ncclpp/api.hpp>

#include <initializer_list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Throws an error that says what to do if there is no driver or no GPU.
inline int count_devices(const cuda_table& cuda, error_context context) {
  int count = 0;
  context.device = -1;
  NCCLPP_CALL(cuda, context, cudaGetDeviceCount, &count);
  if (count == 0) check(cuda, cudaErrorNoDevice, "cudaGetDeviceCount", context);
  return count;
}

inline void check_device(const cuda_table& cuda, int index, const error_context& context) {
  const int count = count_devices(cuda, context);
  if (index >= 0 && index < count) return;
  refuse(context, "there is no GPU ", index, ": this process sees ", count,
         ", numbered from 0. CUDA_VISIBLE_DEVICES may hide others");
}

inline std::string bus_id_of(const cuda_table& cuda, int index, const error_context& context) {
  check_device(cuda, index, context);
  char id[32] = {};
  NCCLPP_CALL(cuda, context, cudaDeviceGetPCIBusId, id, int{sizeof id}, index);
  return id;
}

}  // namespace detail

/// A GPU, by its index in this process. Only a name: it is checked when it is used.
class device {
 public:
  /// The GPU of that index.
  constexpr explicit device(int index) noexcept : index_(index) {}

  /// The index that CUDA knows it by.
  [[nodiscard]] constexpr int index() const noexcept { return index_; }

  /// The number of GPUs that this process sees: 0 if there is none, or no driver. Throws
  /// cuda_error if the driver is too old or broken.
  template <class Api = linked_api>
  [[nodiscard]] static int count(call_site where = call_site::current()) {
    const detail::cuda_table& cuda = detail::cuda_of<Api>;
    int found = 0;
    int driver = 0;
    const cudaError_t code = NCCLPP_TRY(cuda, cuda.cudaGetDeviceCount(&found));
    if (code == cudaSuccess) return found;
    NCCLPP_TRY(cuda, cuda.cudaDriverGetVersion(&driver));
    if (code == cudaErrorNoDevice || driver == 0) return 0;
    detail::throw_error(cuda, code, "cudaGetDeviceCount", {"count", where});
  }

  /// The calling thread's current GPU. Throws cuda_error.
  template <class Api = linked_api>
  [[nodiscard]] static device current(call_site where = call_site::current()) {
    int index = 0;
    NCCLPP_CALL(detail::cuda_of<Api>, (error_context{"current", where}), cudaGetDevice, &index);
    return device{index};
  }

  /// One of its attributes. Makes no context. Throws usage_error or cuda_error.
  template <class Api = linked_api>
  [[nodiscard]] int attribute(cudaDeviceAttr which, call_site where = call_site::current()) const {
    const error_context context{"attribute", where, -1, index_};
    detail::check_device(detail::cuda_of<Api>, index_, context);
    int value = 0;
    NCCLPP_CALL(detail::cuda_of<Api>, context, cudaDeviceGetAttribute, &value, which, index_);
    return value;
  }

  /// Its PCI address, such as "0000:1C:00.0". Makes no context. Throws usage_error or cuda_error.
  template <class Api = linked_api>
  [[nodiscard]] std::string bus_id(call_site where = call_site::current()) const {
    return detail::bus_id_of(detail::cuda_of<Api>, index_, {"bus_id", where, -1, index_});
  }

  /// \cond
  friend constexpr bool operator==(device a, device b) noexcept { return a.index_ == b.index_; }
  friend constexpr bool operator!=(device a, device b) noexcept { return a.index_ != b.index_; }
  friend constexpr bool operator<(device a, device b) noexcept { return a.index_ < b.index_; }
  /// \endcond

 private:
  int index_;
};

/// Some GPUs, in order. Converts from a braced list or a vector of `int` or `device`.
class device_list {
 public:
  /// \cond
  device_list() = default;
  device_list(std::initializer_list<device> devices) : devices_(devices) {}
  device_list(std::initializer_list<int> indices) : devices_(indices.begin(), indices.end()) {}
  device_list(std::vector<device> devices) noexcept : devices_(std::move(devices)) {}
  device_list(const std::vector<int>& indices)
      : devices_(indices.data(), indices.data() + indices.size()) {}
  /// \endcond

  /// Every GPU that this process sees. Throws cuda_error, with advice, if there is none.
  template <class Api = linked_api>
  [[nodiscard]] static device_list all(call_site where = call_site::current()) {
    const int count = detail::count_devices(detail::cuda_of<Api>, {"device_list::all", where});
    std::vector<device> devices;
    devices.reserve(static_cast<std::size_t>(count));
    for (int index = 0; index < count; ++index) devices.emplace_back(index);
    return devices;
  }

  /// @{
  /// As for a vector.
  [[nodiscard]] std::size_t size() const noexcept { return devices_.size(); }
  [[nodiscard]] bool empty() const noexcept { return devices_.empty(); }
  [[nodiscard]] device operator[](std::size_t i) const noexcept { return devices_[i]; }
  [[nodiscard]] auto begin() const noexcept { return devices_.begin(); }
  [[nodiscard]] auto end() const noexcept { return devices_.end(); }
  /// @}

 private:
  std::vector<device> devices_;
};

NCCLPP_END_NAMESPACE
