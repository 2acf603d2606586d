// Copies and fills.
#include "call.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

struct copy_shape {
  std::size_t width;
  std::size_t height = 1;
  std::size_t to_pitch = width;
  std::size_t from_pitch = width;

  [[nodiscard]] std::size_t extent(std::size_t pitch) const { return (height - 1) * pitch + width; }
};

bool touches_freed_memory(int device, const location& where) {
  if (!where.freed()) return false;
  misuse("a copy or fill ran after its memory was freed");
  fault_device(device, cudaErrorIllegalAddress);
  return true;
}

struct copy_work {
  int device;
  location to;
  location from;
  copy_shape shape;
  std::shared_ptr<block> staging{};
  task copying{};

  [[nodiscard]] bool link_has(std::set<int> device_state::*trouble) const {
    return from.on_device() && to.on_device() && from.owner->device != to.owner->device &&
           (device_at(from.owner->device).*trouble).count(to.owner->device) != 0;
  }

  bool operator()() {
    if (link_has(&device_state::stalls_copies)) return false;
    if (touches_freed_memory(device, to) || touches_freed_memory(device, from)) return true;
    return copying.run(shape.width * shape.height, [*this,
                                                    bad = link_has(&device_state::corrupts)] {
      for (std::size_t row = 0; row < shape.height; ++row) {
        copy_bytes(to.data + row * shape.to_pitch, from.data + row * shape.from_pitch, shape.width);
      }
      if (bad) corrupt(to.data, shape.width);
    });
  }
};

enum class completion { asynchronous, synchronous };

void copy(const stream_ptr& stream, void* to, const void* from, copy_shape shape,
          cudaMemcpyKind kind, completion mode) {
  require(static_cast<unsigned>(kind) <= cudaMemcpyDefault, cudaErrorInvalidMemcpyDirection);
  require(shape.width <= shape.to_pitch && shape.width <= shape.from_pitch,
          cudaErrorInvalidPitchValue);
  if (shape.width == 0 || shape.height == 0) return;
  copy_work work{stream->device, locate(to), locate(from), shape};
  const std::size_t source_bytes = shape.extent(shape.from_pitch);
  require(shape.extent(shape.to_pitch) <= work.to.room && source_bytes <= work.from.room);
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  require(!(to_device && work.to.pageable()) && !(from_device && work.from.pageable()));

  // The host waits where CUDA's would: for a pageable destination, for a pageable source too big
  // to stage, and for a synchronous copy unless it stays on devices.
  const bool between_devices = work.to.on_device() && work.from.on_device();
  const bool waits = !stream->capture &&
                     (work.to.pageable() || (work.from.pageable() && source_bytes > chunk_bytes) ||
                      (mode == completion::synchronous && !between_devices));
  if (work.from.pageable() && !waits && !stream->capture) {
    work.staging = std::make_shared<block>(source_bytes);
    copy_bytes(work.staging->data(), work.from.data, source_bytes);
    work.from.data = work.staging->data();
  }
  submit(stream, std::move(work));
  if (waits) synchronize(stream);
}

void fill(const stream_ptr& stream, void* pointer, int value, std::size_t bytes, completion mode) {
  if (bytes == 0) return;
  const location to = locate(pointer);
  require(!to.pageable() && bytes <= to.room);
  submit(stream, [to, value, bytes, device = stream->device, filling = task{}]() mutable {
    return touches_freed_memory(device, to) ||
           filling.run(bytes, [to, value, bytes] { fill_bytes(to.data, value, bytes); });
  });
  if (mode == completion::synchronous && !to.on_device() && !stream->capture) synchronize(stream);
}

}  // namespace

void enqueue_copy(const stream_ptr& stream, void* to, const void* from, std::size_t bytes,
                  cudaMemcpyKind kind) {
  copy(stream, to, from, {bytes}, kind, completion::asynchronous);
}

NCCLPP_SIM_API cudaError_t cudaMemcpy(void* dst, const void* src, size_t count,
                                      cudaMemcpyKind kind) {
  return cuda_call(__func__, [&] {
    copy(use_stream(nullptr), dst, src, {count}, kind, completion::synchronous);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count,
                                           cudaMemcpyKind kind, cudaStream_t stream) {
  return cuda_call(__func__, [&] { enqueue_copy(use_stream(stream), dst, src, count, kind); });
}

NCCLPP_SIM_API cudaError_t cudaMemcpy2D(void* dst, size_t dpitch, const void* src, size_t spitch,
                                        size_t width, size_t height, cudaMemcpyKind kind) {
  return cuda_call(__func__, [&] {
    copy(use_stream(nullptr), dst, src, {width, height, dpitch, spitch}, kind,
         completion::synchronous);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src,
                                             size_t spitch, size_t width, size_t height,
                                             cudaMemcpyKind kind, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    copy(use_stream(stream), dst, src, {width, height, dpitch, spitch}, kind,
         completion::asynchronous);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemcpyPeer(void* dst, int dstDevice, const void* src, int srcDevice,
                                          size_t count) {
  return cuda_call(__func__, [&] {
    context_of(dstDevice);
    context_of(srcDevice);
    // It is ordered against all work on both devices; waiting on the host is the simple way.
    wait(drained(srcDevice));
    wait(drained(dstDevice));
    const auto stream = use_stream(nullptr);
    enqueue_copy(stream, dst, src, count, cudaMemcpyDeviceToDevice);
    synchronize(stream);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src,
                                               int srcDevice, size_t count, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    context_of(dstDevice);
    context_of(srcDevice);
    enqueue_copy(use_stream(stream), dst, src, count, cudaMemcpyDeviceToDevice);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cuda_call(
      __func__, [&] { fill(use_stream(nullptr), devPtr, value, count, completion::synchronous); });
}

NCCLPP_SIM_API cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count,
                                           cudaStream_t stream) {
  return cuda_call(
      __func__, [&] { fill(use_stream(stream), devPtr, value, count, completion::asynchronous); });
}

}  // namespace ncclpp::sim::detail
