#pragma once

// What the manual's fragments may use without declaring it. docs/concepts.md tells the reader.

#include <ncclpp/ncclpp.hpp>

#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace nc = ncclpp;
using namespace std::chrono_literals;

namespace manual {

struct fragment {
  nc::communicator comm = nc::connect(nc::job::from_environment());
  const int rank = comm.rank();
  const int size = comm.size();
  nc::stream stream{comm.device()};
  nc::device_buffer<float> x{comm.device(), std::vector<float>(1024, static_cast<float>(rank + 1))};
  nc::device_buffer<float> y{comm.device(), std::vector<float>(1024)};
};

template <class Fragment>
int run_fragment() {
  Fragment code;
  code.run();
  // A failure has been logged, and so is noticed. A mismatch may show only in close().
  if (!code.comm.failed()) code.comm.close();
  return 0;
}

/// Registers a `main` under its place in the manual, such as "README.md:12".
struct example {
  using entry_point = std::function<int(int, char**)>;

  example(const char* place, int (*run)(int, char**)) { all()[place] = run; }
  example(const char* place, int (*run)()) {
    all()[place] = [run](int, char**) { return run(); };
  }

  static std::map<std::string, entry_point>& all() {
    static std::map<std::string, entry_point> examples;
    return examples;
  }
};

}  // namespace manual
