#include "call.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <unordered_map>
#include <utility>

#include "link.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

struct process_state {
  std::map<std::string, function_record, std::less<>> by_name;
  std::unordered_map<const char*, const function_record*> by_literal;
  std::array<char, 1024> warning{};
  pthread_key_t thread_key{};
  bool announced = false;
  bool cuda_started = false;
  bool forked = false;
  bool exiting = false;
};

// A plain pointer, freed through a pthread key: the main thread's state must outlive its
// thread_local objects, because static destructors make calls too.
thread_local thread_state* this_thread_state = nullptr;

process_state& process();

void after_fork_in_child() {
  process().forked = process().cuda_started;
  forget_threads();
  forget_link();
  unlock_and_restore_signals();
}

process_state& process() {
  static auto* const instance = [] {
    auto* state = new process_state;
    pthread_key_create(&state->thread_key, [](void* thread) {
      const entry held;
      delete static_cast<thread_state*>(thread);
      this_thread_state = nullptr;
    });
    pthread_atfork(lock_without_signals, unlock_and_restore_signals, after_fork_in_child);
    return state;
  }();
  return *instance;
}

void tally(std::vector<std::uint64_t>& calls, const function_record& function) {
  if (calls.size() <= function.index) calls.resize(function.index + 1);
  ++calls[function.index];
}

void announce() {
  if (std::exchange(process().announced, true) || environment_flag("NCCLPP_SIM_QUIET")) return;
  std::fprintf(stderr, "ncclpp simulator: CUDA and NCCL are simulated on the host (%zu GPUs)\n",
               machine().devices.size());
}

/// Counts a call, and names it as the thread's call in progress for as long as it lives.
class call_scope {
 public:
  explicit call_scope(const char* name) : thread{this_thread()} {
    const function_record*& record = process().by_literal[name];
    if (record == nullptr) record = &function_named(name);
    announce();
    tally(machine().calls, *record);
    tally(thread.calls, *record);
    thread.function = record;
    thread.injected = 0;
  }
  ~call_scope() { thread.function = nullptr; }
  call_scope(const call_scope&) = delete;
  call_scope& operator=(const call_scope&) = delete;

  thread_state& thread;
};

void obey_hangs(const function_record& function, int device) {
  const auto hung = [&function, device] {
    const auto& hangs = machine().hangs;
    return std::any_of(hangs.begin(), hangs.end(), [&](const hang_rule& rule) {
      return (rule.function == "*" || rule.function == function.name) &&
             (rule.device < 0 || rule.device == device);
    });
  };
  if (hung()) wait([&] { return !hung(); });
}

int injected_code(const thread_state& thread, bool nccl) {
  auto& rules = machine().failures;
  int code = 0;
  for (auto rule = rules.begin(); rule != rules.end();) {
    const bool matches = (rule->function.empty() || rule->function == thread.function->name) &&
                         (rule->thread == 0 || rule->thread == thread.id);
    if (matches && --rule->countdown == 0) {
      code = nccl ? rule->nccl_code : rule->cuda_code;
      machine().failed_function = thread.function->name;
      rule = rules.erase(rule);
    } else {
      ++rule;
    }
  }
  return code;
}

cudaError_t run_cuda(thread_state& thread, body_ref body, int device, bool needs_driver) {
  try {
    if (needs_driver) require_driver();
    obey_hangs(*thread.function, device == current_device ? thread.device : device);
    thread.injected = injected_code(thread, false);
    if (thread.injected == 0 || thread.function->releases) body();
    return static_cast<cudaError_t>(thread.injected);
  } catch (const cuda_failure& failure) {
    return failure.code;
  } catch (const std::bad_alloc&) {
    return cudaErrorMemoryAllocation;
  }
}

cudaError_t run_runtime(const char* name, body_ref body, int device, bool needs_driver) {
  const entry held;
  const call_scope call{name};
  const cudaError_t code = run_cuda(call.thread, body, device, needs_driver);
  if (code != cudaSuccess) call.thread.last_error = code;
  return code;
}

ncclResult_t run_nccl(thread_state& thread, body_ref body, int since) {
  return guarded([&] {
    const std::string& name = thread.function->name;
    if (machine().nccl_version < since) {
      refuse(ncclInvalidUsage, name + " needs NCCL " + std::to_string(since));
    }
    obey_hangs(*thread.function, thread.device);
    thread.injected = injected_code(thread, true);
    if (thread.injected == 0 || thread.function->releases) body();
    if (thread.injected != 0 && !thread.function->releases) {
      refuse(static_cast<ncclResult_t>(thread.injected), "Simulated failure of " + name);
    }
  });
}

ncclResult_t or_injected(const thread_state& thread, ncclResult_t result) {
  return thread.injected != 0 ? static_cast<ncclResult_t>(thread.injected) : result;
}

}  // namespace

const function_record& function_named(std::string_view name) {
  name = name.substr(0, name.find('_'));
  auto& records = process().by_name;
  if (const auto known = records.find(name); known != records.end()) return known->second;
  function_record record{std::string{name}, records.size(), false};
  for (const char* verb :
       {"Free", "Destroy", "Abort", "Deregister", "Unregister", "Release", "End"}) {
    record.releases = record.releases || name.find(verb) != std::string_view::npos;
  }
  return records.emplace(name, record).first->second;
}

thread_state& this_thread() {
  if (this_thread_state == nullptr) {
    this_thread_state = new thread_state;
    pthread_setspecific(process().thread_key, this_thread_state);
  }
  if (this_thread_state->machine != machine().id) {
    *this_thread_state = thread_state{};
    open_groups() = 0;
    this_thread_state->machine = machine().id;
  }
  return *this_thread_state;
}

bool& per_thread_default() noexcept {
  thread_local bool flag = false;
  return flag;
}

void misuse(std::string_view what) {
  const function_record* function = this_thread().function;
  std::fprintf(stderr, "ncclpp simulator: misuse in %s: %.*s\n",
               function != nullptr ? function->name.c_str() : "a stream",
               static_cast<int>(what.size()), what.data());
  ++machine().misuses;
  if (machine().abort_on_misuse) std::abort();
}

void warn(const std::string& text) {
  std::snprintf(process().warning.data(), process().warning.size(), "%s", text.c_str());
}

const char* last_warning() {
  // NCCL hands out its one buffer unlocked. A copy keeps that race out of users' TSan runs.
  thread_local std::array<char, 1024> copy;
  copy = process().warning;
  return copy.data();
}

void refuse(ncclResult_t code, const std::string& text) {
  warn(text);
  throw nccl_failure{code};
}

bool in_forked_child() { return process().forked; }

void require_driver() {
  process_state& state = process();
  require(!state.forked, cudaErrorInitializationError);
  require(!state.exiting, cudaErrorCudartUnloading);
  if (!std::exchange(state.cuda_started, true)) {
    // Registered at the first call, as the real runtime does: older statics outlive CUDA.
    std::atexit([] {
      const entry held;
      process().exiting = true;
    });
  }
  require(machine().driver_version / 1000 >= CUDART_VERSION / 1000, cudaErrorInsufficientDriver);
  require(!machine().devices.empty() && !machine().no_gpu, cudaErrorNoDevice);
}

ncclResult_t guarded(body_ref body) {
  try {
    body();
    return ncclSuccess;
  } catch (const nccl_failure& failure) {
    return failure.code;
  } catch (const cuda_failure& failure) {
    warn("Cuda failure '" + std::string{describe(failure.code).text} + "'");
    return ncclUnhandledCudaError;
  } catch (const std::bad_alloc&) {
    warn("Failed to allocate host memory");
    return ncclSystemError;
  }
}

cudaError_t cuda_call(const char* name, body_ref body, int device) {
  return run_runtime(name, body, device, true);
}

cudaError_t driverless_call(const char* name, body_ref body) {
  return run_runtime(name, body, current_device, false);
}

cudaError_t driver_call(const char* name, body_ref body) {
  const entry held;
  const call_scope call{name};
  return run_cuda(call.thread, body, current_device, true);
}

void plain_call(const char* name, body_ref body) {
  const entry held;
  const call_scope call{name};
  body();
}

ncclResult_t nccl_call(const char* name, body_ref body, int since) {
  const entry held;
  const call_scope call{name};
  return or_injected(call.thread, run_nccl(call.thread, body, since));
}

ncclResult_t grouped_call(const char* name, body_ref body, int since) {
  const entry held;
  const call_scope call{name};
  ++open_groups();
  const ncclResult_t own = run_nccl(call.thread, body, since);
  if (own != ncclSuccess) call.thread.group.error = own;
  const ncclResult_t ended = end_group();
  return or_injected(call.thread, own != ncclSuccess ? own : ended);
}

}  // namespace ncclpp::sim::detail
