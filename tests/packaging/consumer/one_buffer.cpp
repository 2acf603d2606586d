// For the routes that only deliver the files of another. It compiles in a fifth of the time.

#include <ncclpp/cuda.hpp>

#include <cstdio>

int main() {
  const ncclpp::stream stream{ncclpp::device{3}};
  const ncclpp::device_buffer<int> x{ncclpp::device{3}, {7}};
  std::printf("GPU 3 holds %d\n", x.to_host(stream).at(0));
}
