// Sharded data-parallel training. Each rank takes its samples of the batch; then, bucket by bucket,
// a reduce-scatter sums the gradients, each rank updates its shard, and an all-gather shares the
// new weights. With --kill a rank dies, and the others go on from their last checkpoint. Most
// launchers end the survivors unless told not to: see docs/verdicts.md.

#include <ncclpp/ncclpp.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <map>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "kernels.hpp"

namespace nc = ncclpp;

namespace {

constexpr int buckets = 3;
constexpr int checkpoint_every = 5;

// All that training needs to go on, for any number of ranks.
struct checkpoint {
  std::vector<float> weights;
  std::vector<float> momentum = std::vector<float>(model::parameters);
  std::vector<float> losses = {};  // one for each step so far
};

class trainer {
 public:
  trainer(nc::communicator_ref comm, const checkpoint& from)
      : comm_(std::move(comm)), losses_(from.losses) {
    nc::fill_zero(arena_, stream_);
    nc::copy(from.weights, weights_.subspan(0, model::parameters), stream_);
    nc::copy(from.momentum, gradients_.subspan(0, model::parameters), stream_);
    for (int b = 0; b < buckets; ++b) nc::copy(shard(gradients_, b), momentum(b), stream_);
  }

  void step() {
    nc::fill_zero(gradients_, stream_);
    nc::fill_zero(loss_, stream_);
    model::add_gradients(weights_.data(), gradients_.data(), loss_.data(), comm_.rank(),
                         comm_.size(), stream_.native());
    for (int b = 0; b < buckets; ++b) {
      comm_.reduce_scatter(gradients_.part(b, buckets), shard(gradients_, b), nc::sum);
      model::descend(shard(weights_, b).data(), momentum(b).data(), shard(gradients_, b).data(),
                     shard_size_, stream_.native());
      comm_.all_gather(shard(weights_, b), weights_.part(b, buckets));
    }
    comm_.all_reduce(loss_, nc::sum);
    losses_.push_back(loss_.to_host(stream_).front());
  }

  // Between steps the gradients' space is free, so the momentum is gathered there.
  [[nodiscard]] checkpoint save() const {
    for (int b = 0; b < buckets; ++b) comm_.all_gather(momentum(b), gradients_.part(b, buckets));
    return {weights_.subspan(0, model::parameters).to_host(stream_),
            gradients_.subspan(0, model::parameters).to_host(stream_), losses_};
  }

 private:
  [[nodiscard]] nc::device_span<float> shard(nc::device_span<float> whole, int bucket) const {
    return whole.part(bucket, buckets).part(comm_.rank(), comm_.size());
  }
  [[nodiscard]] nc::device_span<float> momentum(int bucket) const {
    return momentum_.part(bucket, buckets);
  }

  nc::communicator_ref comm_;
  nc::stream_ref stream_ = comm_.stream();
  std::vector<float> losses_;
  // The parameters are padded, so that each bucket has an equal shard for each rank.
  std::size_t shard_size_ = (model::parameters - 1) / elements(buckets, comm_.size()) + 1;
  std::size_t padded_ = shard_size_ * elements(buckets, comm_.size());
  nc::device_buffer<float> arena_{comm_.device(), 2 * padded_ + buckets* shard_size_ + 1};
  nc::device_span<float> weights_ = arena_.subspan(0, padded_);
  nc::device_span<float> gradients_ = arena_.subspan(padded_, padded_);
  nc::device_span<float> momentum_ = arena_.subspan(2 * padded_, shard_size_* buckets);
  nc::device_span<float> loss_ = arena_.subspan(arena_.size() - 1, 1);
};

// Returns the loss of each step. This process dies before step `fatal_step`, if there is one.
std::vector<float> train(nc::communicator& comm, int steps, int fatal_step) {
  std::map<int, checkpoint> saved;
  for (int i = 0; i < model::parameters; ++i) {
    saved[0].weights.push_back(0.1F * static_cast<float>(pattern(1, i, 0)));
  }
  for (;;) {
    try {
      // A failure can come between one rank's checkpoint and another's.
      int step = comm.all_reduce_value(saved.rbegin()->first, nc::min);
      trainer training{comm, saved.at(step)};
      while (step < steps) {
        if (step == fatal_step) (void)std::raise(SIGKILL);
        training.step();
        if (++step % checkpoint_every == 0 || step == steps) saved[step] = training.save();
        if (saved.size() > 2) saved.erase(saved.begin());
      }
      return saved.at(steps).losses;
    } catch (const nc::peer_lost_error&) {
      comm = nc::recover(std::move(comm));
      if (comm.rank() == 0) fmt::print("going on with {} rank(s)\n", comm.size());
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  arguments given{argc, argv, "training [STEPS] [--kill RANK STEP]"};
  const int steps = given.number(50, 2);
  const bool kills = given.flag("--kill");
  const int victim = kills ? given.number(-1, 0) : -1;
  const int fatal_step = kills ? given.number(-1, 0) : -1;
  given.finish();

  nc::communicator comm = nc::connect(nc::job::from_environment());
  given.require(!kills || (victim < comm.size() && fatal_step >= 0 && fatal_step < steps));
  const nc::device_guard guard{comm.device()};
  const std::vector<float> losses = train(comm, steps, comm.rank() == victim ? fatal_step : -1);
  if (comm.rank() != 0) return 0;

  // Only the order of the sums differs from a run on one rank.
  nc::communicator alone{nc::unique_id::generate(), 0, 1, comm.device()};
  const std::vector<float> reference = train(alone, steps, -1);
  const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-3F * b; };
  const bool right =
      std::equal(losses.begin(), losses.end(), reference.begin(), reference.end(), close) &&
      losses.back() < losses.front();
  fmt::print("{} steps, ending on {} rank(s): loss {:.6f} to {:.6f}; on one rank {:.6f}: {}\n",
             steps, comm.size(), losses.front(), losses.back(), reference.back(),
             right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const std::exception& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
