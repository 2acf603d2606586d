// Must compile, with ncclpp before its neighbours and after them.

#ifdef NCCLPP_FIRST
#include <ncclpp/ncclpp.hpp>
#endif

#include <fmt/format.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <latch>
#include <span>
#include <vector>

static_assert(FMT_VERSION == 40100);

using namespace std;
using namespace std::chrono;

// As CUDA declares them.
int min(int a, int b);
float max(float a, float b);

// As Thrust does.
namespace thrust {
template <class T>
T min(const T& a, const T& b);
template <class T>
T max(const T& a, const T& b);
}  // namespace thrust
using namespace thrust;

// As PyTorch does, with other names that ncclpp also has.
namespace at {
struct tensor {};
tensor min(const tensor& self);
tensor max(const tensor& self);
tensor sum(const tensor& self);
tensor prod(const tensor& self);
tensor copy(const tensor& self, const tensor& source);
namespace detail {}
}  // namespace at
using namespace at;

#ifndef NCCLPP_FIRST
#include <ncclpp/ncclpp.hpp>
#endif

void use(ncclpp::team& team, ncclpp::device_buffer<float>& x, vector<ncclpp::device>& gpus) {
  ncclpp::group([&] {
    team[0].all_reduce(x, ncclpp::min);
    team[0].all_reduce(span{x.data(), x.size()}, ncclpp::max);
  });
  team.run([](ncclpp::communicator& comm) { comm.wait(seconds{min(1, 2)}); });
  (void)max(tensor{});
  // Lookup through the arguments must not find ncclpp's copy in place of the standard's.
  copy(gpus.begin(), gpus.begin() + 1, gpus.begin() + 1);
}
