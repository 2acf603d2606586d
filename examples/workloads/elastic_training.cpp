// Trains a small network on a mesh of data, pipeline and tensor ranks. It can lose a rank, go on
// with fewer, and take a replacement, and still ends with the weights of an undisturbed run.
//
// The arithmetic is on the host, so this also runs on the simulator.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <ncclpp/ncclpp.hpp>
#include <thread>

#include "arguments.hpp"

namespace nc = ncclpp;

namespace {

using floats = std::vector<float>;

constexpr std::size_t width = 16;  // Each stage of the pipeline is one square layer.
constexpr std::size_t batch = 24;  // For the whole job, however many replicas share it.
constexpr float learning_rate = 0.3F;
// Gradients are added as integers, so that the sum does not depend on who had which sample.
constexpr float fixed_point = 1 << 30;

template <class Integer>
std::size_t index(Integer value) {
  return static_cast<std::size_t>(value);
}

// A fixed number between -1 and 1.
float pattern(std::size_t a, std::size_t b) {
  return static_cast<float>((a * 7919 + b * 104729 + a * b * 31) % 2001) / 1000 - 1;
}

// Runs `call` on a copy of `values` on the GPU, and returns what it leaves there.
template <class T, class Call>
std::vector<T> through(const nc::communicator& comm, const std::vector<T>& values, Call call) {
  nc::device_buffer<T> buffer(comm.device(), values);
  call(buffer);
  comm.wait();
  return buffer.to_host(comm.stream());
}

template <class T>
std::vector<T> sum_over(const nc::communicator& comm, const std::vector<T>& values) {
  return through(comm, values, [&](auto& data) { comm.all_reduce(data, nc::sum); });
}

void send(const nc::communicator& comm, const floats& values, int to) {
  through(comm, values, [&](auto& data) { comm.send(data, to); });
}

floats receive(const nc::communicator& comm, std::size_t count, int from) {
  return through(comm, floats(count), [&](auto& data) { comm.recv(data, from); });
}

// One step for this rank's *shard*: the rows of its stage's layer that its tensor rank holds.
// Returns the new weights. On the last stage, `loss` is set.
floats train_step(const nc::mesh& mesh, floats weights, int step, float& loss) {
  const nc::communicator& dp = mesh["dp"];
  const nc::communicator& pp = mesh["pp"];
  const nc::communicator& tp = mesh["tp"];
  const bool is_last = pp.rank() == pp.size() - 1;
  const std::size_t rows = weights.size() / width;
  const std::size_t first_row = rows * index(tp.rank());

  floats samples;
  for (std::size_t sample = index(dp.rank()); sample < batch; sample += index(dp.size())) {
    for (std::size_t i = 0; i < width; ++i) {
      samples.push_back(pattern(index(step % 4) * batch + sample, i));
    }
  }
  const std::size_t count = samples.size();
  const floats in = pp.rank() == 0 ? samples : receive(pp, count, pp.rank() - 1);
  floats out(count);
  for (std::size_t at = 0; at < count; at += width) {
    for (std::size_t row = 0; row < rows; ++row) {
      float total = 0;
      for (std::size_t i = 0; i < width; ++i) total += weights[row * width + i] * in[at + i];
      out[at + first_row + row] = std::tanh(total);
    }
  }
  out = sum_over(tp, out);

  // The network is to halve its input. The last of `sums` is the loss.
  std::vector<std::int64_t> sums(weights.size() + 1);
  floats out_gradient(count);
  if (is_last) {
    for (std::size_t i = 0; i < count; ++i) {
      out_gradient[i] = out[i] - samples[i] / 2;
      sums.back() += std::llround(out_gradient[i] * out_gradient[i] * fixed_point);
    }
  } else {
    send(pp, out, pp.rank() + 1);
    out_gradient = receive(pp, count, pp.rank() + 1);
  }
  floats in_gradient(count);
  for (std::size_t at = 0; at < count; at += width) {
    for (std::size_t row = 0; row < rows; ++row) {
      const std::size_t unit = at + first_row + row;
      const float slope = out_gradient[unit] * (1 - out[unit] * out[unit]);
      for (std::size_t i = 0; i < width; ++i) {
        sums[row * width + i] += std::llround(slope * in[at + i] * fixed_point);
        in_gradient[at + i] += slope * weights[row * width + i];
      }
    }
  }
  if (pp.rank() > 0) send(pp, sum_over(tp, in_gradient), pp.rank() - 1);

  sums = sum_over(dp, sums);
  const auto mean = [](std::int64_t sum) { return static_cast<float>(sum) / fixed_point / batch; };
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= learning_rate * mean(sums[i]);
  loss = mean(sums.back());
  return weights;
}

// The weights that this process holds, and their way to a rank that takes over a shard.
class model {
 public:
  // `split` is the size of the pipeline axis, and of the tensor axis.
  explicit model(int split) : split_{split} {}

  int step = 0;

  void initialise() {
    for (int shard = 0; shard < shards(); ++shard) {
      floats& weights = held_[{0, shard}];
      for (std::size_t i = 0; i < shard_size(); ++i) {
        weights.push_back(pattern(1000 + index(shard), i * i) / 4);
      }
    }
  }

  float train(const nc::mesh& mesh) {
    const int shard = mesh["pp"].rank() * split_ + mesh["tp"].rank();
    float loss = 0;
    held_[{step + 1, shard}] = train_step(mesh, held_.at({step, shard}), step, loss);
    // A failure can come between one rank's update and another's, so two versions are kept.
    held_.erase(held_.begin(), held_.lower_bound({step++, 0}));
    return loss;
  }

  // A collective that takes all ranks to the newest step of which every shard has survived.
  void share(const nc::communicator& world) {
    step = INT_MAX;
    for (int shard = 0; shard < shards(); ++shard) {
      int newest = -1;
      for (const auto& [key, weights] : held_) newest = key.second == shard ? key.first : newest;
      step = std::min(step, world.all_reduce_value(newest, nc::max));
    }
    for (int shard = 0; shard < shards(); ++shard) {
      const auto own = held_.find({step, shard});
      const int root = world.all_reduce_value(own != held_.end() ? world.rank() : -1, nc::max);
      if (root < 0) throw std::runtime_error("every replica of a shard is lost");
      held_[{step, shard}] =
          through(world, world.rank() == root ? own->second : floats(shard_size()),
                  [&](auto& data) { world.broadcast(data, root); });
    }
  }

  // Of every bit of every shard. It must follow `share`.
  std::uint64_t hash() const {
    std::uint64_t hash = 0xcbf29ce484222325;
    for (int shard = 0; shard < shards(); ++shard) {
      for (const float weight : held_.at({step, shard})) {
        std::uint32_t bits = 0;
        std::memcpy(&bits, &weight, sizeof bits);
        hash = (hash ^ bits) * 0x100000001b3;
      }
    }
    return hash;
  }

 private:
  int shards() const { return split_ * split_; }
  std::size_t shard_size() const { return width * width / index(split_); }

  int split_;
  std::map<std::pair<int, int>, floats> held_;  // By step and shard.
};

// Readers see the whole invitation or none, and other users cannot read it.
void publish(const std::string& invitation, const std::string& path) {
  namespace fs = std::filesystem;
  const std::string temporary = path + ".new";
  std::ofstream file{temporary};
  fs::permissions(temporary, fs::perms::owner_read | fs::perms::owner_write);
  if (!(file << invitation << std::endl)) throw std::runtime_error("cannot write " + temporary);
  fs::rename(temporary, path);
}

nc::communicator join_through(const std::string& path) {
  std::ifstream file{path};
  if (!file) throw std::runtime_error("cannot read " + path);
  std::string invitation(5000, '\0');  // More than join takes, which then says so.
  file.read(invitation.data(), static_cast<std::streamsize>(invitation.size()));
  invitation.resize(index(file.gcount()));
  return nc::join(invitation, nc::device{0});
}

}  // namespace

int main(int argc, char** argv) try {
  int steps = 40;
  planned_death death;
  std::string invite_file;
  std::string join_file;
  arguments given{"elastic_training [STEPS] [--kill RANK STEP] [--invite FILE] [--join FILE]"};
  given.add_number("STEPS", steps, 8);
  given.add_kill(death);
  given.add_file("--invite", invite_file);
  given.add_file("--join", join_file);
  given.parse(argc, argv);

  const bool joins = !join_file.empty();
  nc::communicator world =
      joins ? join_through(join_file) : nc::connect(nc::job::from_environment());
  given.require(death.rank < world.size() && death.step < steps);
  const int fatal_step = world.rank() == death.rank ? death.step : -1;
  const int split = world.size() == 1 ? 1 : 2;
  int wanted = invite_file.empty() || joins ? 0 : world.size();
  nc::mesh mesh{std::move(world), {{"dp", nc::rest}, {"pp", split}, {"tp", split}}};

  model weights{split};
  if (!joins) weights.initialise();
  floats losses;
  for (bool changed = true, failed = false;;) {
    try {
      const bool reports = mesh.world().rank() == 0;
      if (changed) {
        weights.share(mesh.world());
        wanted = mesh.world().all_reduce_value(wanted, nc::max);
        if (reports) {
          fmt::print("step {}: {} rank(s) at work, {} spare\n", weights.step, mesh.size(),
                     mesh.world().size() - mesh.size());
        }
        if (reports && failed && !invite_file.empty()) publish(mesh.world().invite(), invite_file);
      }
      if (weights.step == steps) break;

      // A job that has asked for a replacement saves the last quarter of its steps for it.
      if (mesh.size() < wanted && weights.step >= steps - steps / 4) {
        std::this_thread::sleep_for(std::chrono::milliseconds{20});
      } else if (mesh.is_spare()) {
        ++weights.step;
      } else {
        if (weights.step == fatal_step) (void)std::raise(SIGKILL);
        losses.push_back(weights.train(mesh));
      }
      const int before = mesh.world().size();
      mesh = nc::grow(std::move(mesh));
      changed = mesh.world().size() != before || weights.step == steps;
    } catch (const nc::peer_lost_error&) {
      mesh = nc::recover(std::move(mesh));  // NOLINT(bugprone-use-after-move): grow has left it
      changed = failed = true;
    }
  }

  // Only the last stage knows the loss. One that has seen all the steps must have seen it fall.
  const bool stalled =
      losses.size() >= index(steps) && losses.front() > 0 && !(losses.back() < losses.front());
  const bool right = mesh.world().all_reduce_value(stalled ? 1 : 0, nc::max) == 0;
  if (mesh.world().rank() == 0) {
    fmt::print("weights {:016x}{}\n", weights.hash(), right ? "" : ", and the loss has NOT fallen");
  }
  mesh.close();
  return right ? 0 : 1;
} catch (const std::exception& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
