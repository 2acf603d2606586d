#pragma once

/// \file
/// All that is worked out once for a bucket, so that a call has nothing to do for each tensor.

#include <ncclpp/detail/call/bucket_launch.hpp>
#include <ncclpp/detail/call/bucket_plan.hpp>
#include <ncclpp/detail/call/symmetric_memory.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct bucket_tensor {
  char* data;
  std::size_t bytes;
  datatype type;
  arena_place place;
};

/// GPU memory that grows without freeing. A free would wait for the whole GPU, and a graph may
/// still use the old block. All the old ones together are a third of the newest.
template <class Api>
class growing_memory {
 public:
  explicit growing_memory(const api_table& api) noexcept : api_(api) {}
  growing_memory(const growing_memory&) = delete;
  growing_memory& operator=(const growing_memory&) = delete;
  ~growing_memory() {
    for (block& each : blocks_) each.memory.free(api_, api_);
  }

  /// Makes sure that there are `bytes` from next() on.
  void reserve(std::size_t bytes, const error_context& context) {
    std::size_t size = blocks_.empty() ? 0 : blocks_.back().memory.bytes;
    if (taken_ + bytes <= size) return;
    size = size == 0 ? 16384 : 4 * size;
    while (size < bytes) size *= 4;
    blocks_.reserve(blocks_.size() + 1);
    blocks_.push_back({allocate(api_, api_, device{context.device}, size, memory_kind::standard,
                                nullptr, context)});
    taken_ = 0;
  }

  [[nodiscard]] char* next() const noexcept {
    return static_cast<char*>(blocks_.back().memory.data) + taken_;
  }

  void take(std::size_t bytes) noexcept { taken_ += bytes; }

 private:
  struct block {
    allocation memory;
  };

  const api_table& api_;
  std::vector<block> blocks_;
  std::size_t taken_ = 0;
};

/// What a bucket keeps from one plan to the next.
template <class Api>
struct bucket_resources {
  bucket_resources(const shared_state& state, const error_context& context)
      : comm(state),
        kernel(copy_kernel::on_gpu(state->api, context)),
        scratch(state->api),
        pieces(state->api) {}

  const shared_state comm;
  const copy_kernel kernel;
  growing_memory<Api> scratch;  ///< The plans share it, as they share their tensors.
  growing_memory<Api> pieces;   ///< Each plan takes its own.
};

/// A bucket's tensors as they were at one time. A group or graph that holds a call shares it.
template <class Api>
class prepared_bucket {
 public:
  /// Makes no CUDA call: `resources` already has the memory that plan_bounds asked for. `ranges`
  /// are those of the tensors, in order of address.
  template <class Tensor>
  prepared_bucket(std::shared_ptr<bucket_resources<Api>> resources,
                  const std::vector<Tensor>& tensors, const lean_vector<byte_range>& ranges)
      : resources_(std::move(resources)), list_(new owned_list{{}, ranges}) {
    describe(tensors);
    lay_out(bucket_plan<Tensor>{tensors});
  }
  prepared_bucket(const prepared_bucket&) = delete;
  prepared_bucket& operator=(const prepared_bucket&) = delete;

  ~prepared_bucket() {
    comm_state& comm = *resources_->comm;
    if (comm.owner != nullptr) comm.owner->flush(comm);  // See tensor_list.
  }

  [[nodiscard]] const bucket_launch& launch() const noexcept { return launch_; }
  [[nodiscard]] byte_range memory() const noexcept { return byte_range{*list_}; }

  /// What the flight recorder shows: the type of all tensors, or else bytes.
  [[nodiscard]] datatype type() const noexcept { return type_; }
  [[nodiscard]] std::size_t count() const noexcept { return bytes_ / size_of(type_); }

  /// Comes before each call. It has work to do only if the stream is not that of the last.
  void prepare_stream(const stream_info& stream, const error_context& context) {
    if (pieces_.empty()) return;
    if (!resources_->comm->orders_streams) resources_->comm->orders_streams = true;
    const api_table& api = resources_->comm->api;
    const device_scope scope{api, context.device, context};
    if (is_capturing(api, stream.handle, context)) return upload_now(api, context);
    const stream_id id = stream.identify();
    if (id == last_stream_ && id != unknown_stream) return;
    // The communicator may not have ordered the streams of its earlier calls.
    if (hooks() != nullptr) hooks()->order_behind_calls(stream, {{}, memory()}, context);
    if (!uploaded_) upload(api, stream.handle, context);
    last_stream_ = id;
  }

 private:
  using segment = bucket_launch::segment;

  struct owned_list : tensor_list {
    lean_vector<byte_range> storage;
  };

  template <class Tensor>
  void describe(const std::vector<Tensor>& tensors) {
    std::string& words = list_->description;
    if (!tensors.empty()) type_ = tensors.front().type;
    bool mixed = false;
    for (const Tensor& each : tensors) {
      words += text(each.bytes / size_of(each.type), " x ", name_of(each.type));
      if (each.place.arena != 0) {
        words += text(" at byte ", each.place.offset, " of arena ", each.place.arena);
      }
      words += ';';
      bytes_ += each.bytes;
      mixed = mixed || each.type != type_;
    }
    if (mixed) type_ = datatype::uint8;
    list_->digest = static_cast<std::uint32_t>(hash_of(words)) | 1U;
    list_->ranges = {list_->storage.data(), list_->storage.size()};
    list_->self = std::shared_ptr<const void>{list_, static_cast<const tensor_list*>(list_.get())};
  }

  template <class Plan>
  void lay_out(const Plan& plan) {
    std::size_t offset = 0;
    for (const auto& run : plan.runs) {
      const datatype type = run.first->type;
      if (!run.packed) {
        in_place_.push_back(segment{run.first->data, run.bytes, type});
        continue;
      }
      if (packed_.empty() || packed_.back().type != type) {
        packed_.push_back(segment{resources_->scratch.next() + offset, 0, type});
      }
      for (std::size_t done = 0; done < run.bytes; done += copy_piece::most_bytes) {
        const auto bytes = (std::min<std::size_t>)(run.bytes - done, copy_piece::most_bytes);
        pieces_.push_back(copy_piece{run.first->data + done, static_cast<unsigned>(offset + done),
                                     static_cast<unsigned>(bytes)});
      }
      packed_.back().bytes += packing::scratch_for(run.bytes);
      offset += packing::scratch_for(run.bytes);
    }
    launch_ = {{in_place_.data(), in_place_.size()},
               {packed_.data(), packed_.size()},
               {},
               resources_->kernel};
    if (pieces_.empty()) return;
    table_ = resources_->pieces.next();
    resources_->pieces.take(pieces_.size() * sizeof(copy_piece));
    launch_.pieces = {reinterpret_cast<const copy_piece*>(table_), pieces_.size()};
  }

  /// It goes on the call's own stream, because to wait for another could mean waiting for a peer's
  /// kernel. CUDA takes up to 64 KiB of pageable memory without blocking.
  void upload(const cuda_table& cuda, cudaStream_t stream, const error_context& context) const {
    constexpr std::size_t step = 65536;
    const auto* const host = reinterpret_cast<const char*>(pieces_.data());
    const std::size_t bytes = pieces_.size() * sizeof(copy_piece);
    for (std::size_t done = 0; done < bytes; done += step) {
      NCCLPP_CALL(cuda, context, cudaMemcpyAsync, table_ + done, host + done,
                  (std::min)(step, bytes - done), cudaMemcpyHostToDevice, stream);
    }
  }

  /// For a graph, which can be launched on any stream and should not hold the copy.
  void upload_now(const cuda_table& cuda, const error_context& context) {
    if (uploaded_) return;
    const relaxed_capture relaxed{cuda};
    const auto own = make_stream(cuda, context.device, 0, context);
    upload(cuda, own->handle, context);
    NCCLPP_CALL(cuda, context, cudaStreamSynchronize, own->handle);
    uploaded_ = true;
  }

  const std::shared_ptr<bucket_resources<Api>> resources_;
  const std::shared_ptr<owned_list> list_;
  lean_vector<segment> in_place_;
  lean_vector<segment> packed_;
  lean_vector<copy_piece> pieces_;
  bucket_launch launch_;
  char* table_ = nullptr;  // Where the pieces go in GPU memory.
  std::size_t bytes_ = 0;
  datatype type_ = datatype::uint8;
  stream_id last_stream_ = unknown_stream;
  bool uploaded_ = false;  // The host has seen the pieces arrive.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
