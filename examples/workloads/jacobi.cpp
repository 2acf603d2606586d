// Jacobi iteration on a plate whose rows are split across the ranks. A priority stream relaxes each
// slab's two edge rows and swaps them with the neighbours, while another relaxes the interior. Two
// such steps are captured in a graph. The result is the same, bit for bit, for any number of ranks.

#include <ncclpp/ncclpp.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "kernels.hpp"

namespace nc = ncclpp;

namespace {

// `rows` rows of the plate from `first_row` on. The outermost rows and columns stay as they are.
std::vector<float> initial_rows(int first_row, int rows, int width) {
  std::vector<float> cells;
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int x = 0; x < width; ++x) cells.push_back(static_cast<float>(2 + pattern(0, row, x)));
  }
  return cells;
}

std::vector<float> solve_on_host(int height, int width, int steps) {
  std::vector<float> now = initial_rows(0, height + 2, width);
  std::vector<float> next = now;
  for (int step = 0; step < steps; ++step, now.swap(next)) {
    for (int row = 1; row <= height; ++row) {
      for (std::size_t i = elements(row, width) + 1; i + 1 < elements(row + 1, width); ++i) {
        next[i] = relaxed(&now[i], width);
      }
    }
  }
  return {now.begin() + width, now.end() - width};
}

// Returns the plate on rank 0.
std::vector<float> solve(const nc::communicator& comm, int height, int width, int steps) {
  const int rank = comm.rank();
  const auto rows_before = [&](int r) { return static_cast<int>(1LL * height * r / comm.size()); };
  const int rows = rows_before(rank + 1) - rows_before(rank);

  // Rows 1 to `rows` are this rank's, between a halo row on either side.
  const std::vector<float> start = initial_rows(rows_before(rank), rows + 2, width);
  nc::device_buffer<float> even{comm.device(), start};
  nc::device_buffer<float> odd{comm.device(), start};
  const nc::stream interior{comm.device()};
  const nc::stream edges{comm.device(), nc::stream_priority::high};

  const auto step = [&](const nc::device_buffer<float>& in, nc::device_buffer<float>& out) {
    const auto row = [&](int index) { return out.part(index, rows + 2); };
    edges.wait_for(interior);
    relax_rows(in.data(), out.data(), width, 1, 1, edges.native());
    relax_rows(in.data(), out.data(), width, rows, 1, edges.native());
    nc::group([&] {
      if (rank > 0) comm.send_recv(row(1), rank - 1, row(0), rank - 1, edges);
      if (rank + 1 < comm.size())
        comm.send_recv(row(rows), rank + 1, row(rows + 1), rank + 1, edges);
    });
    relax_rows(in.data(), out.data(), width, 2, std::max(rows - 2, 0), interior.native());
    interior.wait_for(edges);
  };
  const nc::graph two_steps = nc::capture(interior, [&] {
    step(even, odd);
    step(odd, even);
  });
  for (int done = 0; done < steps; done += 2) two_steps.launch(interior);

  std::vector<std::size_t> counts(elements(comm.size()));
  std::generate(counts.begin(), counts.end(), [&, r = 0]() mutable {
    ++r;
    return elements(rows_before(r) - rows_before(r - 1), width);
  });
  nc::device_buffer<float> plate{comm.device(), rank == 0 ? elements(height, width) : 0};
  comm.gather_v(even.subspan(elements(width), elements(rows, width)), plate, counts, 0, interior);
  return plate.to_host(interior);
}

}  // namespace

int main(int argc, char** argv) try {
  int height = 1024;
  int width = 1024;
  int steps = 200;
  arguments given{"jacobi [HEIGHT WIDTH STEPS], with even STEPS and a row for each rank"};
  given.add_number("HEIGHT", height);
  given.add_number("WIDTH", width, 3);
  given.add_number("STEPS", steps);
  given.parse(argc, argv);

  const nc::communicator comm = nc::connect(nc::job::from_environment());
  given.require(steps % 2 == 0 && height >= comm.size());
  const nc::device_guard guard{comm.device()};
  const std::vector<float> plate = solve(comm, height, width, steps);
  if (comm.rank() != 0) return 0;

  const bool right = plate == solve_on_host(height, width, steps);
  fmt::print("{} x {}, {} steps on {} rank(s): sum {:.6f}, {} the host's\n", height, width, steps,
             comm.size(), std::accumulate(plate.begin(), plate.end(), 0.0),
             right ? "every cell equal to" : "DIFFERENT from");
  return right ? 0 : 1;
} catch (const std::exception& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
