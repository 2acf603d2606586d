// manual_examples PLACE [ARGUMENT...]: runs the C++ block at that place in the manual.

#include <ncclpp/sim.hpp>

#include "examples.inc"  // written by extract.py

int main(int argc, char** argv) {
  const int status = manual::example::all().at(argc > 1 ? argv[1] : "")(argc - 1, argv + 1);
  return ncclpp::sim::misuses() == 0 ? status : 1;
}
