// The program's own kernels: the calls that nvcc generates to register and launch them, and the
// host functions that stand for them.
#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <ncclpp/sim.hpp>
#include <stdexcept>

#include "call.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

// An H100's limits.
constexpr unsigned max_block_depth = 64;
constexpr unsigned max_grid_height = 65535;
constexpr int max_blocks_per_multiprocessor = 32;
constexpr int default_shared_bytes = 48 << 10;
constexpr int max_shared_bytes = 227 << 10;

struct replacement {
  std::vector<std::size_t> parameter_sizes;
  std::function<void(void**)> function;
};

struct kernel_record {
  std::string symbol;  ///< empty unless nvcc's code has registered the kernel
  const replacement* replaced_by = nullptr;
  int shared_limit = default_shared_bytes;
  bool reported = false;

  [[nodiscard]] std::string name() const {
    if (symbol.empty()) return "(unnamed)";
    const std::unique_ptr<char, decltype(&std::free)> readable{
        abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), &std::free};
    return readable ? readable.get() : symbol;
  }
};

/// Part of the program and not of the machine, so sim::reset leaves it alone.
struct kernel_table {
  std::map<const void*, kernel_record> by_address;
  /// None is ever destroyed: a launch may be using it, and its captures may call CUDA.
  std::list<replacement> replacements;
};

kernel_table& kernels() {
  static auto* const instance = new kernel_table;
  return *instance;
}

kernel_record& known_kernel(const void* address) {
  require(address != nullptr, cudaErrorInvalidDeviceFunction);
  return kernels().by_address[address];
}

/// A copy of one argument, aligned for any parameter.
struct alignas(128) argument_chunk {
  std::array<std::byte, 128> bytes;
};
using stored_argument = std::vector<argument_chunk>;

struct unreachable_pointer {
  const void* address;
};

/// One execution of a replacement. A graph makes a new one for each replay.
struct execution {
  const kernel_record* kernel;
  const replacement* replaced_by;
  kernel_launch shape;
  std::uintptr_t machine_id;
  std::vector<stored_argument> arguments;
  std::vector<location> memory{};  ///< keeps what it uses mapped

  /// Runs without the lock.
  void run();

  void fault(cudaError_t code, const std::string& what) const {
    const entry held;
    std::fprintf(stderr, "ncclpp simulator: the kernel %s %s\n", kernel->name().c_str(),
                 what.c_str());
    if (machine().id == machine_id) fault_device(shape.device, code);
  }
};

thread_local execution* this_execution = nullptr;

void execution::run() {
  std::vector<void*> addresses;
  for (stored_argument& argument : arguments) addresses.push_back(argument.data());
  this_execution = this;
  inside_flag() = false;
  try {
    replaced_by->function(addresses.data());
  } catch (const unreachable_pointer& pointer) {
    std::array<char, 32> address{};
    std::snprintf(address.data(), address.size(), "%p", pointer.address);
    fault(cudaErrorIllegalAddress, "was given " + std::string{address.data()} + ", which GPU " +
                                       std::to_string(shape.device) + " cannot access");
  } catch (const std::exception& error) {
    fault(cudaErrorLaunchFailure, "threw: " + std::string{error.what()});
  } catch (...) {
    fault(cudaErrorLaunchFailure, "threw");
  }
  inside_flag() = true;
  this_execution = nullptr;
}

execution& running_execution() {
  if (this_execution == nullptr) {
    throw std::logic_error{"ncclpp::sim: this thread is not running a kernel's replacement"};
  }
  return *this_execution;
}

void check_shape(const kernel_launch& shape, const kernel_record& kernel) {
  const dim3 grid = shape.grid;
  const dim3 block = shape.block;
  const auto most =
      static_cast<unsigned>(attribute_of(device_at(shape.device), cudaDevAttrMaxThreadsPerBlock));
  require(std::min({grid.x, grid.y, grid.z, block.x, block.y, block.z}) != 0 && grid.x <= INT_MAX &&
              std::max(grid.y, grid.z) <= max_grid_height && block.z <= max_block_depth &&
              std::uint64_t{block.x} * block.y <= most / block.z,
          cudaErrorInvalidConfiguration);
  require(shape.shared_bytes <= static_cast<std::size_t>(kernel.shared_limit));
}

/// Also says why on standard error, once for each kernel, because few programs check a launch.
[[noreturn]] void refuse_launch(kernel_record& kernel) {
  if (!std::exchange(kernel.reported, true)) {
    std::fprintf(stderr,
                 "ncclpp simulator: cannot launch the kernel %s, because the simulator runs no "
                 "device code. Give it a host function with ncclpp::sim::replace_kernel\n",
                 kernel.name().c_str());
  }
  throw cuda_failure{cudaErrorNotSupported};
}

void enqueue_kernel(const void* address, dim3 grid, dim3 block, void** arguments,
                    std::size_t shared_bytes, cudaStream_t handle) {
  const stream_ptr stream = use_stream(handle);
  require(stream->device == this_thread().device, cudaErrorInvalidResourceHandle);
  kernel_record& kernel = known_kernel(address);
  const kernel_launch shape{grid, block, shared_bytes, stream->device};
  check_shape(shape, kernel);
  if (kernel.replaced_by == nullptr) refuse_launch(kernel);

  execution launched{&kernel, kernel.replaced_by, shape, machine().id, {}};
  for (const std::size_t size : kernel.replaced_by->parameter_sizes) {
    require(arguments != nullptr);
    stored_argument& copy = launched.arguments.emplace_back(size / sizeof(argument_chunk) + 1);
    std::memcpy(copy.data(), *arguments++, size);
  }
  submit(stream, [launched = std::move(launched), running = task{}]() mutable {
    return running.run(SIZE_MAX, [launched]() mutable { launched.run(); });
  });
}

cudaError_t count_active_blocks(const char* name, int* blocks, const void* address, int threads) {
  return cuda_call(name, [&] {
    const device_state& device = device_at(current_context());
    known_kernel(address);
    require(threads > 0);
    store(blocks, std::min(max_blocks_per_multiprocessor,
                           attribute_of(device, cudaDevAttrMaxThreadsPerMultiProcessor) / threads));
  });
}

}  // namespace

void set_replacement(const void* kernel, std::initializer_list<std::size_t> parameter_sizes,
                     std::function<void(void**)> function) {
  if (kernel == nullptr) throw std::invalid_argument{"ncclpp::sim: the kernel is null"};
  const entry held;
  kernels().replacements.push_back({parameter_sizes, std::move(function)});
  known_kernel(kernel).replaced_by = &kernels().replacements.back();
}

void* translate_pointer(const void* pointer) {
  execution& running = running_execution();
  if (pointer == nullptr) return nullptr;
  const entry held;
  if (machine().id != running.machine_id) throw unreachable_pointer{pointer};
  // It may be the end of an allocation.
  const std::size_t past = locate(pointer).pageable() ? 1 : 0;
  const location where = locate(to_handle<void*>(to_id(pointer) - past));
  if (!where.reachable_from(running.shape.device, 1)) throw unreachable_pointer{pointer};
  const auto same = [&](const location& kept) { return kept.owner == where.owner; };
  if (std::none_of(running.memory.begin(), running.memory.end(), same)) {
    running.memory.push_back(where);
  }
  return where.data + past;
}

NCCLPP_SIM_API cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim,
                                            void** args, size_t sharedMem, cudaStream_t stream) {
  return cuda_call(__func__,
                   [&] { enqueue_kernel(func, gridDim, blockDim, args, sharedMem, stream); });
}

NCCLPP_SIM_API cudaError_t cudaLaunchCooperativeKernel(const void* func, dim3 gridDim,
                                                       dim3 blockDim, void** args, size_t sharedMem,
                                                       cudaStream_t stream) {
  return cuda_call(__func__,
                   [&] { enqueue_kernel(func, gridDim, blockDim, args, sharedMem, stream); });
}

NCCLPP_SIM_API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func,
                                               void** args) {
  return cuda_call(__func__, [&] {
    require(config != nullptr);
    enqueue_kernel(func, config->gridDim, config->blockDim, args, config->dynamicSmemBytes,
                   config->stream);
  });
}

// What programs ask about a kernel before they launch it. Each kernel seems to use no registers and
// no shared memory.

NCCLPP_SIM_API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  return cuda_call(__func__, [&] {
    const device_state& device = device_at(current_context());
    cudaFuncAttributes found{};
    found.maxDynamicSharedSizeBytes = known_kernel(func).shared_limit;
    found.maxThreadsPerBlock = attribute_of(device, cudaDevAttrMaxThreadsPerBlock);
    found.ptxVersion = found.binaryVersion =
        10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor) +
        attribute_of(device, cudaDevAttrComputeCapabilityMinor);
    store(attr, found);
  });
}

// Only so that a program with device.cuh links. The simulated driver cannot launch such a function.
NCCLPP_SIM_API cudaError_t cudaGetFuncBySymbol(cudaFunction_t* /*function*/, const void* /*func*/) {
  return cuda_call(__func__, [&] { require(false, cudaErrorNotSupported); });
}

NCCLPP_SIM_API cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr,
                                                int value) {
  return cuda_call(__func__, [&] {
    current_context();
    kernel_record& kernel = known_kernel(func);
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    require(value >= 0 && value <= max_shared_bytes);
    kernel.shared_limit = value;
  });
}

NCCLPP_SIM_API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    int* numBlocks, const void* func, int blockSize, size_t /*dynamicSMemSize*/) {
  return count_active_blocks(__func__, numBlocks, func, blockSize);
}

NCCLPP_SIM_API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* numBlocks, const void* func, int blockSize, size_t /*dynamicSMemSize*/,
    unsigned /*flags*/) {
  return count_active_blocks(__func__, numBlocks, func, blockSize);
}

// What nvcc's generated code calls. Registration runs before main, so it must not start the
// machine, and none of these is counted or made to fail but the launch, as cudaLaunchKernel.

NCCLPP_SIM_API void** __cudaRegisterFatBinary(void* /*image*/) {
  static void* module = nullptr;
  return &module;
}

NCCLPP_SIM_API void __cudaRegisterFatBinaryEnd(void** /*module*/) {}

NCCLPP_SIM_API void __cudaUnregisterFatBinary(void** /*module*/) {}

NCCLPP_SIM_API char __cudaInitModule(void** /*module*/) { return 1; }

/// Only device code and the cuda...Symbol functions, which are missing, could reach the variable.
NCCLPP_SIM_API void __cudaRegisterVar(void** /*module*/, char* /*variable*/, char* /*address*/,
                                      const char* /*symbol*/, int /*external*/, size_t /*size*/,
                                      int /*constant*/, int /*global*/) {}

NCCLPP_SIM_API void __cudaRegisterFunction(void** /*module*/, const char* address, char* /*entry*/,
                                           const char* symbol, int /*thread_limit*/,
                                           uint3* /*thread*/, uint3* /*block*/, dim3* /*threads*/,
                                           dim3* /*blocks*/, int* /*warp_size*/) {
  const entry held;
  known_kernel(address).symbol = symbol;
}

/// A stack, because evaluating one launch's arguments may launch another kernel.
NCCLPP_SIM_API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                                    cudaStream_t stream) {
  const entry held;
  this_thread().configurations.push_back({grid, block, shared_bytes, stream, nullptr, 0});
  return 0;
}

NCCLPP_SIM_API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                                      void* stream) {
  const entry held;
  thread_state& thread = this_thread();
  if (thread.configurations.empty()) return thread.last_error = cudaErrorMissingConfiguration;
  const cudaLaunchConfig_t top = thread.configurations.back();
  thread.configurations.pop_back();
  *grid = top.gridDim;
  *block = top.blockDim;
  *shared_bytes = top.dynamicSmemBytes;
  *static_cast<cudaStream_t*>(stream) = top.stream;
  return cudaSuccess;
}

/// A kernel's handle is its address.
NCCLPP_SIM_API cudaError_t __cudaGetKernel(const void** handle, const void* address) {
  *handle = address;
  return cudaSuccess;
}

NCCLPP_SIM_API cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block,
                                              void** arguments, size_t shared_bytes,
                                              cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}

}  // namespace ncclpp::sim::detail

ncclpp::sim::kernel_launch ncclpp::sim::current_launch() {
  return detail::running_execution().shape;
}
