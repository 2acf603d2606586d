#include "buckets.hpp"

#include <numeric>

namespace bench {
namespace {

using tensor_counts = std::vector<std::size_t>;
using tensor_spans = std::vector<nc::device_span<float>>;

constexpr std::size_t kib = 1024 / sizeof(float);

/// The parameters of GPT-2 with 12 layers, or only its biases and layer norms.
tensor_counts gpt2(bool with_matrices) {
  constexpr std::size_t width = 768;
  tensor_counts counts;
  if (with_matrices) counts = {50257 * width, 1024 * width};
  const auto norm = [&] { counts.insert(counts.end(), 2, width); };
  const auto linear = [&](std::size_t inputs, std::size_t outputs) {
    if (with_matrices) counts.push_back(inputs * outputs);
    counts.push_back(outputs);
  };
  for (int layer = 0; layer < 12; ++layer) {
    norm();
    linear(width, 3 * width);
    linear(width, width);
    norm();
    linear(width, 4 * width);
    linear(4 * width, width);
  }
  return counts;
}

struct workload {
  std::string id;
  std::string title;
  tensor_counts counts;
  double speedup = 0;  ///< Over one group. With none, it must only keep up.

  [[nodiscard]] std::size_t bytes() const {
    return std::accumulate(counts.begin(), counts.end(), std::size_t{0}) * sizeof(float);
  }
};

/// Those of at most `max_bytes`.
std::vector<workload> workloads(std::size_t max_bytes) {
  tensor_counts lopsided(8, kib);
  lopsided.push_back(16384 * kib);
  std::vector<workload> all{{"256x1K", "256 x 1 KiB", tensor_counts(256, kib), 5},
                            {"gpt2_small", "GPT-2's 96 small tensors", gpt2(false), 2.7},
                            {"256x64K", "256 x 64 KiB", tensor_counts(256, 64 * kib), 2.4},
                            {"8x1K", "8 x 1 KiB", tensor_counts(8, kib)},
                            {"16x1K", "16 x 1 KiB", tensor_counts(16, kib)},
                            {"32x1M", "32 x 1 MiB", tensor_counts(32, 1024 * kib)},
                            {"8x1K+16M", "8 x 1 KiB and 16 MiB", lopsided},
                            {"gpt2", "all 146 tensors of GPT-2", gpt2(true)}};
  const auto too_large = [&](const workload& each) { return each.bytes() > max_bytes; };
  all.erase(std::remove_if(all.begin(), all.end(), too_large), all.end());
  return all;
}

/// Tensors that each have their own cudaMalloc.
struct separate_tensors {
  separate_tensors(nc::device gpu, const tensor_counts& counts) {
    for (const std::size_t count : counts) spans.emplace_back(owners.emplace_back(gpu, count));
  }

  std::vector<nc::device_buffer<float>> owners;
  tensor_spans spans;
};

/// What a careful program does without ncclpp: one kernel copies every tensor into a flat buffer,
/// and another copies the sums back. It borrows the bucket's kernel, and launches it directly.
class packed_by_hand {
 public:
  packed_by_hand(nc::device gpu, const tensor_spans& tensors)
      : kernel_(nc::detail::copy_kernel::on_gpu(nc::detail::cuda_of<nc::linked_api>,
                                                {"packing by hand", {}, -1, gpu.index()})) {
    std::vector<piece> pieces;
    unsigned offset = 0;  // Every tensor here is a multiple of the kernel's alignment.
    for (const nc::device_span<float> each : tensors) {
      for (std::size_t done = 0; done < each.size_bytes(); done += piece::most_bytes) {
        const auto bytes = static_cast<unsigned>(
            std::min<std::size_t>(each.size_bytes() - done, piece::most_bytes));
        pieces.push_back({reinterpret_cast<char*>(each.data()) + done, offset, bytes});
        offset += bytes;
      }
    }
    pieces_ = {gpu, pieces};
    flat_ = {gpu, offset / sizeof(float)};
  }

  void all_reduce(const local_rank& rank) {
    copy(/*packs=*/true, rank.stream);
    check(ncclAllReduce(flat_.data(), flat_.data(), flat_.size(), ncclFloat, ncclSum, rank.handle,
                        rank.stream));
    copy(/*packs=*/false, rank.stream);
  }

 private:
  using piece = nc::detail::copy_piece;

  void copy(bool packs, cudaStream_t stream) {
    check(kernel_.launch({pieces_.data(), pieces_.size()}, reinterpret_cast<char*>(flat_.data()),
                         packs, stream));
  }

  nc::detail::copy_kernel kernel_;
  nc::device_buffer<piece> pieces_;
  nc::device_buffer<float> flat_;
};

/// Ranks may be threads on one GPU, where allocating, freeing or copying to the host could wait for
/// the kernel of a rank that has gone ahead. So the ranks meet between those and any collective.
class bucket_races {
 public:
  bucket_races(const world& ranks, const arguments& chosen, scorecard& card)
      : world_(ranks), chosen_(chosen), card_(card), rank_(ranks.local().front()) {}

  void run() {
    const std::vector<workload> fitting = workloads(chosen_.max_bytes);
    for (const workload& each : fitting) race_bucket(each);
    race_call_in_arena();
    if (!fitting.empty()) race_bucket_in_arena(fitting.back());
  }

  void run_against(process_group& torch) {
    for (const workload& work : workloads(chosen_.max_bytes)) {
      const separate_tensors tensors{comm_.device(), work.counts};
      const nc::bucket bucket = bucket_of(tensors.spans);
      for (const auto each : tensors.spans) torch.add_tensor(each.data(), each.size());
      const auto coalesced = [&] {
        torch.all_reduce_coalesced(rank_.stream);
        check(cudaStreamSynchronize(rank_.stream));
      };
      card_.add({"bucket." + work.id + ".vs_torch",
                 fmt::format("Time to completion, bucket of {}, against PyTorch {}", work.title,
                             torch.version()),
                 {},
                 {},
                 our_side,
                 "torch"},
                timed({one_group(tensors.spans), one_bucket(bucket, tensors.spans),
                       verified("torch", tensors.spans, coalesced)}));
      torch.forget_tensors();
    }
  }

 private:
  void race_bucket(const workload& work) {
    const separate_tensors tensors{comm_.device(), work.counts};
    const nc::bucket bucket = bucket_of(tensors.spans);
    packed_by_hand by_hand{comm_.device(), tensors.spans};
    const auto packed = [&] {
      by_hand.all_reduce(rank_);
      check(cudaStreamSynchronize(rank_.stream));
    };
    const timings taken = timed({one_group(tensors.spans), one_bucket(bucket, tensors.spans),
                                 verified("by_hand", tensors.spans, packed)});
    const std::string title = "Time to completion, bucket of " + work.title;
    card_.add({"bucket." + work.id, title + ", against one group",
               work.speedup > 0 ? 1 / work.speedup : 1.10},
              taken);
    card_.add({"bucket." + work.id + ".by_hand",
               title + ", against packing by hand",
               1.10,
               {},
               our_side,
               "by_hand"},
              taken);
  }

  void race_call_in_arena() {
    const separate_tensors plain{comm_.device(), {kib}};
    meet();
    nc::arena arena{comm_, 1024};
    const tensor_spans carved{arena.allocate<float>(kib)};
    if (!arena.symmetric()) world_.say("# The arena is not a symmetric window here");
    const auto raw = [&](int calls) {
      for (int i = 0; i < calls; ++i) raw_all_reduce(plain.spans.front());
      check(cudaStreamSynchronize(rank_.stream));
    };
    const auto ours = [&](int calls) {
      for (int i = 0; i < calls; ++i) comm_.all_reduce(carved.front(), nc::sum);
      comm_.wait();
    };
    const std::string title = "Time to completion, 1 KiB all-reduce in an arena";
    card_.add({"arena.1K.single", title + ", with a wait after each"},
              timed({verified(raw_side, plain.spans, [&] { raw(1); }),
                     verified(our_side, carved, [&] { ours(1); })}));

    constexpr int calls = 100;
    const auto repeated = [](const char* name, const auto& trip) {
      return contender{name, [&trip] {
                         trip(1);
                         return time_us([&] { trip(calls); }) / calls;
                       }};
    };
    card_.add({"arena.1K", fmt::format("{}, {} in a row", title, calls), 1 / 1.5},
              timed({repeated(raw_side, raw), repeated(our_side, ours)}));
  }

  void race_bucket_in_arena(const workload& work) {
    const separate_tensors plain{comm_.device(), work.counts};
    meet();
    nc::arena arena{comm_, work.bytes()};
    tensor_spans carved;
    for (const std::size_t count : work.counts) carved.push_back(arena.allocate<float>(count));
    meet();
    const nc::bucket bucket = bucket_of(carved);
    card_.add({"arena." + work.id,
               "Time to completion, bucket of " + work.title + " in an arena, against one group",
               work.id == "gpt2" ? std::optional{1 / 1.6} : std::nullopt},
              timed({one_group(plain.spans), one_bucket(bucket, carved)}));
  }

  [[nodiscard]] nc::bucket bucket_of(const tensor_spans& tensors) const {
    nc::bucket bucket{comm_};
    for (const nc::device_span<float> each : tensors) bucket.add(each);
    return bucket;
  }

  void raw_all_reduce(nc::device_span<float> tensor) const {
    check(ncclAllReduce(tensor.data(), tensor.data(), tensor.size(), ncclFloat, ncclSum,
                        rank_.handle, rank_.stream));
  }

  [[nodiscard]] contender one_group(const tensor_spans& tensors) {
    return verified(raw_side, tensors, [this, &tensors] {
      check(ncclGroupStart());
      for (const nc::device_span<float> each : tensors) raw_all_reduce(each);
      check(ncclGroupEnd());
      check(cudaStreamSynchronize(rank_.stream));
    });
  }

  [[nodiscard]] contender one_bucket(const nc::bucket& bucket, const tensor_spans& tensors) {
    return verified(our_side, tensors, [this, &bucket] {
      comm_.all_reduce(bucket, nc::sum);
      comm_.wait();
    });
  }

  /// Checks that `trip` sums the tensors, and makes a contender of it. A batch begins with an
  /// untimed trip, which brings the ranks into step.
  [[nodiscard]] contender verified(const char* name, const tensor_spans& tensors,
                                   const std::function<void()>& trip) {
    meet();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      check(cudaMemcpyAsync(tensors[i].data(), own_values(i, tensors[i].size()),
                            tensors[i].size_bytes(), cudaMemcpyDefault, rank_.stream));
    }
    meet();
    trip();
    meet();
    const auto total = static_cast<float>(comm_.size() * (comm_.size() + 1)) / 2;
    const auto own = static_cast<float>(rank_.rank + 1);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::vector<float> sums = tensors[i].to_host(comm_.stream());
      const auto is_sum = [&](float sum, float value) { return sum * own == value * total; };
      if (std::equal(sums.begin(), sums.end(), own_values(i, sums.size()), is_sum)) continue;
      throw std::runtime_error{fmt::format("{} gave a wrong sum in tensor {}", name, i)};
    }
    return {name, [trip] {
              constexpr int trips = 5;
              trip();
              return time_us([&] {
                       for (int i = 0; i < trips; ++i) trip();
                     }) /
                     trips;
            }};
  }

  /// Small whole numbers, which start elsewhere in each tensor.
  [[nodiscard]] const float* own_values(std::size_t tensor, std::size_t count) {
    constexpr std::size_t period = 509;
    for (std::size_t i = values_.size(); i < count + period; ++i) {
      values_.push_back(static_cast<float>(i % period) * static_cast<float>(rank_.rank + 1));
    }
    return &values_[tensor % period];
  }

  [[nodiscard]] timings timed(std::vector<contender> contenders) const {
    timings taken = race(world_, 0.5 * chosen_.effort, std::move(contenders));
    meet();
    return taken;
  }

  void meet() const { world_.drain(rank_.stream); }

  const world& world_;
  const arguments& chosen_;
  scorecard& card_;
  const local_rank& rank_;
  const communicator& comm_ = *rank_.comm;
  std::vector<float> values_;
};

}  // namespace

void measure_buckets(const world& ranks, const arguments& chosen, scorecard& card) {
  bucket_races{ranks, chosen, card}.run();
}

void measure_buckets(const world& ranks, const arguments& chosen, scorecard& card,
                     process_group& torch) {
  bucket_races{ranks, chosen, card}.run_against(torch);
}

}  // namespace bench
