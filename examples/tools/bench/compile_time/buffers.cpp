// A file that only holds buffers and enables peer access. compile_time.py chooses the header.

#ifdef NCCLPP_HEADER
#include NCCLPP_HEADER
#else
#include <ncclpp/cuda.hpp>
#endif

#include <vector>

namespace nc = ncclpp;

std::vector<float> copy_between_gpus(nc::device from, nc::device to, const std::vector<float>& x) {
  nc::enable_peer_access(to, from);
  const nc::stream stream{to};
  const nc::device_buffer<float> source{from, x};
  nc::device_buffer<float> target{to, source.size()};
  nc::copy(source, target, stream);
  return target.to_host(stream);
}
