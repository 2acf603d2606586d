// A mixture-of-experts layer with one expert on each rank. Each token goes to two experts, and
// comes back as the sum of their outputs. How many go where changes with every step, but the GPU
// memory does not: an expert has a slot of fixed capacity for each rank, and `nc::shares` says how
// much of each slot is used.
//
// The arithmetic is on the host, so this also runs on the simulator.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <ncclpp/ncclpp.hpp>
#include <numeric>
#include <vector>

#include "arguments.hpp"

namespace nc = ncclpp;

namespace {

constexpr std::size_t width = 8;
using row = std::array<float, width>;  // One token.

std::size_t index(int value) { return static_cast<std::size_t>(value); }

// Small whole numbers, so that every sum is exact.
row make_token(int rank, int step, int number) {
  row token{};
  std::iota(token.begin(), token.end(), static_cast<float>((rank * 31 + step * 7 + number) % 101));
  return token;
}

// The lower experts are the more popular, and some get nothing from some ranks.
std::array<int, 2> route(const row& token, int experts) {
  const int score = static_cast<int>(token[0]);
  const int first = std::min(score % experts, score / 3 % experts);
  return {first, (first + 1) % experts};
}

void apply_expert(int expert, float* token) {
  std::transform(token, token + width, token,
                 [=](float x) { return x * static_cast<float>(expert + 2) + 1; });
}

void add(const float* part, row& sum) {
  std::transform(sum.begin(), sum.end(), part, sum.begin(), std::plus<>{});
}

class expert_layer {
 public:
  expert_layer(const nc::communicator& comm, int most_tokens)
      : comm_(comm),
        outbox_(comm.device(), elements(2 * most_tokens) * width),
        inbox_(comm.device(), elements(comm.size(), 2 * most_tokens) * width) {
    for (int rank = 0; rank < comm.size(); ++rank) slots_.push_back(rank * 2 * most_tokens);
  }

  std::vector<row> forward(const std::vector<row>& tokens) {
    // Sort the tokens by expert.
    std::vector<std::vector<std::size_t>> chosen(index(comm_.size()));
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      for (const int expert : route(tokens[t], comm_.size())) chosen[index(expert)].push_back(t);
    }
    std::vector<int> sent;
    std::vector<float> packed;
    for (const std::vector<std::size_t>& of_expert : chosen) {
      sent.push_back(static_cast<int>(of_expert.size()));
      for (const std::size_t t : of_expert)
        packed.insert(packed.end(), tokens[t].begin(), tokens[t].end());
    }
    nc::copy(packed, outbox_.subspan(0, packed.size()), comm_.stream());

    // Dispatch, compute, and combine. The way back swaps the two sides.
    const std::vector<int> received = comm_.all_to_all_value(sent);
    const nc::shares outgoing = nc::shares{sent}.times(width);
    const nc::shares incoming = nc::shares{received, slots_}.times(width);
    comm_.all_to_all_v(outbox_, outgoing, inbox_, incoming);
    run_expert(received);
    comm_.all_to_all_v(inbox_, incoming, outbox_, outgoing);

    packed = outbox_.subspan(0, packed.size()).to_host(comm_.stream());
    std::vector<row> outputs(tokens.size());
    std::size_t next = 0;
    for (const std::vector<std::size_t>& of_expert : chosen) {
      for (const std::size_t t : of_expert) add(&packed[width * next++], outputs[t]);
    }
    return outputs;
  }

  [[nodiscard]] long tokens_served() const { return served_; }

 private:
  void run_expert(const std::vector<int>& received) {
    std::vector<float> host = inbox_.to_host(comm_.stream());
    for (std::size_t rank = 0; rank < received.size(); ++rank) {
      for (int t = 0; t < received[rank]; ++t, ++served_) {
        apply_expert(comm_.rank(), &host[index(slots_[rank] + t) * width]);
      }
    }
    nc::copy(host, inbox_, comm_.stream());
    comm_.wait(comm_.stream());
  }

  const nc::communicator& comm_;
  nc::device_buffer<float> outbox_;
  nc::device_buffer<float> inbox_;
  std::vector<int> slots_;  // Where each rank's tokens start in the inbox.
  long served_ = 0;
};

row forward_alone(const row& token, int experts) {
  row sum{};
  for (const int expert : route(token, experts)) {
    row output = token;
    apply_expert(expert, output.data());
    add(output.data(), sum);
  }
  return sum;
}

struct tally {
  long served = 0;
  long wrong = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  int most_tokens = 64;
  int steps = 6;
  arguments given{"experts [TOKENS STEPS]"};
  given.add_number("TOKENS", most_tokens);
  given.add_number("STEPS", steps);
  given.parse(argc, argv);
  given.require(most_tokens <= 65536);

  const nc::communicator comm = nc::connect(nc::job::from_environment());
  expert_layer layer{comm, most_tokens};
  long wrong = 0;
  for (int step = 0; step < steps; ++step) {
    // Batches differ in size, and some are empty.
    std::vector<row> tokens;
    for (int t = 0; t < most_tokens * ((comm.rank() + step) % 4) / 3; ++t) {
      tokens.push_back(make_token(comm.rank(), step, t));
    }
    const std::vector<row> outputs = layer.forward(tokens);
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      wrong += outputs[t] != forward_alone(tokens[t], comm.size());
    }
  }

  bool right = true;
  int expert = 0;
  for (const tally& each : comm.all_gather_value(tally{layer.tokens_served(), wrong})) {
    right = right && each.wrong == 0;
    if (comm.rank() == 0) fmt::print("expert {} served {} tokens\n", expert++, each.served);
  }
  if (comm.rank() == 0) fmt::print("the outputs {} the host's\n", right ? "equal" : "DIFFER from");
  return right ? 0 : 1;
} catch (const std::exception& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
