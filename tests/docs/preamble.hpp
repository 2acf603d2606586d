#pragma once

// What the manual's fragments may use without declaring it. Nothing here is ever linked.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <iostream>
#include <ncclpp/ncclpp.hpp>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace nc = ncclpp;
using namespace std::chrono_literals;

namespace manual {

extern nc::communicator comm;
extern nc::team team;
extern nc::options options;
extern nc::stream stream;
extern nc::device device;
extern nc::unique_id id;
extern nc::device_buffer<float> x, y, in, out, gradients;
extern ncclComm_t raw_comm;
extern cudaStream_t raw_stream;
extern float* pointer;
extern std::size_t count;
extern int rank, size, root, peer;

}  // namespace manual
