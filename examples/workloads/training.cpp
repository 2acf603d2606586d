// Data-parallel training, with the gradients summed while the backward pass goes on. The layers
// form stages. Once a stage has its gradients, a bucket sums the many small ones, and a
// reduce-scatter gives each rank a shard of the matrices to update, which an all-gather then
// shares. With --kill a rank dies, and the others go on from their last checkpoint. Most launchers
// end the survivors unless told not to: see docs/failures.md.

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

constexpr int stages = 3;
constexpr int stage_layers = model::layers / stages;
constexpr int checkpoint_every = 5;
constexpr std::size_t stage_matrices = std::size_t{stage_layers} * model::width * model::width;

using floats = nc::device_buffer<float>;

// All that training needs to go on, for any number of ranks. Each list of numbers has the values of
// some parameters, and then their momentum.
struct checkpoint {
  std::vector<std::vector<float>> matrices;  // for each stage
  std::vector<std::vector<float>> vectors;   // a bias and a gain for each layer
  std::vector<float> losses;                 // one for each step so far
};

checkpoint untrained() {
  checkpoint made;
  for (int s = 0; s < stages; ++s) {
    std::vector<float>& numbers = made.matrices.emplace_back(2 * stage_matrices);
    for (std::size_t i = 0; i < stage_matrices; ++i) {
      numbers[i] = 0.1F * static_cast<float>(pattern(1, s, static_cast<int>(i)));
    }
  }
  for (int v = 0; v < 2 * model::layers; ++v) {
    std::vector<float>& numbers = made.vectors.emplace_back(2 * model::width);
    std::fill_n(numbers.begin(), model::width, v % 2 == 0 ? 0 : 0.1F);
  }
  return made;
}

// Some parameters, with their momentum and gradients. Each is padded to a multiple of `shards`.
class parameters {
 public:
  parameters(nc::device gpu, std::vector<float> saved, int shards) : count_(saved.size() / 2) {
    const std::size_t padded = ((count_ - 1) / elements(shards) + 1) * elements(shards);
    saved.insert(saved.begin() + static_cast<std::ptrdiff_t>(count_), padded - count_, 0);
    saved.resize(3 * padded);
    memory_ = floats{gpu, saved};
  }

  [[nodiscard]] nc::device_span<float> values() { return memory_.part(0, 3); }
  [[nodiscard]] nc::device_span<float> momentum() { return memory_.part(1, 3); }
  [[nodiscard]] nc::device_span<float> gradients() { return memory_.part(2, 3); }

  void descend(int shard, int shards, nc::stream_ref stream) {
    const nc::device_span<float> own = values().part(shard, shards);
    model::descend(own.data(), momentum().part(shard, shards).data(),
                   gradients().part(shard, shards).data(), own.size(), stream.native());
  }

  [[nodiscard]] std::vector<float> save(nc::stream_ref stream) {
    std::vector<float> saved = values().subspan(0, count_).to_host(stream);
    for (const float each : momentum().subspan(0, count_).to_host(stream)) saved.push_back(each);
    return saved;
  }

 private:
  std::size_t count_;
  floats memory_;
};

// Layers whose gradients are summed together.
struct stage {
  parameters matrices;
  std::vector<parameters> vectors;
  nc::bucket small_gradients;
  nc::work summed = {};

  [[nodiscard]] model::layer layer(int i, nc::device_span<float> (parameters::*which)()) {
    return {(matrices.*which)().data() + elements(i, model::width * model::width),
            (vectors[elements(2 * i)].*which)().data(),
            (vectors[elements(2 * i + 1)].*which)().data()};
  }
};

class trainer {
 public:
  trainer(nc::communicator_ref comm, const checkpoint& from)
      : comm_(std::move(comm)), losses_(from.losses) {
    auto next_vector = from.vectors.begin();
    for (const std::vector<float>& matrices : from.matrices) {
      stage made{{gpu_, matrices, size_}, {}, nc::bucket{comm_}};
      for (int v = 0; v < 2 * stage_layers; ++v) {
        made.small_gradients.add(made.vectors.emplace_back(gpu_, *next_vector++, 1).gradients());
      }
      stages_.push_back(std::move(made));
    }
    stages_.back().small_gradients.add(loss_);
    model::load_inputs(samples_, x(0), compute_.native());
  }

  void step() {
    forward();
    for (int s = stages - 1; s >= 0; --s) {
      backward(s);
      start_sums(stages_[elements(s)]);  // They run while the next stage computes.
    }
    for (int s = stages - 1; s >= 0; --s) update(stages_[elements(s)]);
    compute_.wait_for(comm_.last_work());
    losses_.push_back(loss_.to_host(compute_).front());
  }

  [[nodiscard]] checkpoint save() {
    checkpoint saved{{}, {}, losses_};
    for (stage& each : stages_) {
      comm_.all_gather(shard(each.matrices.momentum()), each.matrices.momentum());
      saved.matrices.push_back(each.matrices.save(compute_));
      for (parameters& vector : each.vectors) saved.vectors.push_back(vector.save(compute_));
    }
    return saved;
  }

 private:
  void forward() {
    for (int l = 0; l < model::layers; ++l) {
      const model::layer weights =
          stages_[elements(l / stage_layers)].layer(l % stage_layers, &parameters::values);
      model::forward(samples_, weights, x(l), hidden(l), x(l + 1), compute_.native());
    }
    model::score(samples_, x(0), x(model::layers), loss_.data(), slopes(model::layers),
                 compute_.native());
  }

  void backward(int s) {
    stage& own = stages_[elements(s)];
    for (int i = stage_layers - 1; i >= 0; --i) {
      const int l = s * stage_layers + i;
      model::backward(samples_, own.layer(i, &parameters::values), x(l), hidden(l), slopes(l + 1),
                      own.layer(i, &parameters::gradients), slopes(l), compute_.native());
    }
  }

  void start_sums(stage& own) {
    comm_.stream().wait_for(compute_);
    nc::group([&] {
      comm_.reduce_scatter(own.matrices.gradients(), shard(own.matrices.gradients()), nc::sum);
      comm_.all_reduce(own.small_gradients, nc::sum);
    });
    own.summed = comm_.last_work();
  }

  void update(stage& own) {
    compute_.wait_for(own.summed);  // Not for the later sums on the communicator's stream.
    own.matrices.descend(comm_.rank(), size_, compute_);
    comm_.stream().wait_for(compute_);
    comm_.all_gather(shard(own.matrices.values()), own.matrices.values());
    for (parameters& vector : own.vectors) vector.descend(0, 1, compute_);
  }

  [[nodiscard]] nc::device_span<float> shard(nc::device_span<float> whole) const {
    return whole.part(comm_.rank(), size_);
  }
  [[nodiscard]] float* x(int layer) { return x_.part(layer, model::layers + 1).data(); }
  [[nodiscard]] float* hidden(int layer) { return hidden_.part(layer, model::layers).data(); }
  [[nodiscard]] float* slopes(int layer) { return slopes_.part(layer % 2, 2).data(); }

  nc::communicator_ref comm_;
  std::vector<float> losses_;
  nc::device gpu_ = comm_.device();
  int size_ = comm_.size();
  nc::stream compute_{gpu_};
  model::samples samples_{comm_.rank(), size_};
  std::size_t activations_ = elements(samples_.count(), model::width);
  floats x_{gpu_, (model::layers + 1) * activations_};
  floats hidden_{gpu_, model::layers* activations_};
  floats slopes_{gpu_, 2 * activations_};
  floats loss_{gpu_, 1};
  std::vector<stage> stages_;
};

// Returns the loss of each step. This process dies before step `fatal_step`, if there is one.
std::vector<float> train(nc::communicator& comm, int steps, int fatal_step) {
  std::map<int, checkpoint> saved{{0, untrained()}};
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
  int steps = 50;
  planned_death death;
  arguments given{"training [STEPS] [--kill RANK STEP]"};
  given.add_number("STEPS", steps, 2);
  given.add_kill(death);
  given.parse(argc, argv);

  nc::communicator comm = nc::connect(nc::job::from_environment());
  given.require(death.rank < comm.size() && death.step < steps);
  const nc::device_guard guard{comm.device()};
  const std::vector<float> losses = train(comm, steps, comm.rank() == death.rank ? death.step : -1);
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
