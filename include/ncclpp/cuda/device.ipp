#pragma once

#include <ncclpp/cuda/device.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE int count_devices(const cuda_table& cuda, error_context context) {
  int count = 0;
  context.device = -1;
  NCCLPP_CALL(cuda, context, cudaGetDeviceCount, &count);
  if (count == 0) check(cuda, cudaErrorNoDevice, "cudaGetDeviceCount", context);
  return count;
}

NCCLPP_INLINE void check_device(const cuda_table& cuda, int index, const error_context& context) {
  const int count = count_devices(cuda, context);
  if (index >= 0 && index < count) return;
  refuse(context, "there is no GPU ", index, ": this process sees ", count,
         ", numbered from 0. CUDA_VISIBLE_DEVICES may hide others");
}

NCCLPP_INLINE std::string bus_id_of(const cuda_table& cuda, int index,
                                    const error_context& context) {
  check_device(cuda, index, context);
  char id[32] = {};
  NCCLPP_CALL(cuda, context, cudaDeviceGetPCIBusId, id, int{sizeof id}, index);
  return id;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
