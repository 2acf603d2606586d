#pragma once

/// \file
/// Errors as plain data.

#include <ncclpp/errors.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Which exception a fault becomes. Ranks send each other the value.
enum class fault_kind : std::uint8_t {
  timeout = 0,
  peer_lost = 1,
  mismatch = 2,
  aborted = 3,
  transport = 4,
  nccl = 5,
  cuda = 6,  ///< The code decides between cuda_error and its subclasses.
};

/// Whether a fault of this kind arises in this process, whatever the other ranks do.
constexpr bool is_local(fault_kind kind) noexcept {
  return kind == fault_kind::aborted || kind == fault_kind::nccl || kind == fault_kind::cuda;
}

/// The code of an `aborted` fault that options::stop has caused.
inline constexpr int left_on_purpose = 1;

/// An error as plain data, which can be stored, sent to another rank and thrown many times.
struct fault {
  fault_kind kind = fault_kind::aborted;
  std::string message = {};
  error_context context = {};
  std::vector<int> suspects = {};  ///< The ranks to blame.
  int code = 0;                    ///< What CUDA or NCCL returned.
  std::string detail = {};         ///< NCCL's last warning or, for a timeout, advice.
  /// NCCL reported it for a group that spans several GPUs, so any of them may be the cause.
  bool from_group = false;
  std::vector<int> world_suspects = {};  ///< The root cause, as ranks of the world.
  std::uint64_t world = 0;               ///< Which world that is. It is never sent.
};

/// Runs a step that the failure path can do without. Returns false if memory ran out in it.
NCCLPP_COLD inline bool if_memory_allows(function_ref<void()> step) noexcept {
  try {
    step();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

/// The message of a fault that could not be put into words. A std::string holds it in place.
inline constexpr const char* no_memory_for_message = "out of memory";

/// What `describe` returns or, if memory runs out, a fault of that kind that needs none.
NCCLPP_COLD inline fault fault_or_bare(fault_kind kind, function_ref<fault()> describe) noexcept {
  fault made{kind, no_memory_for_message};
  if_memory_allows([&] { made = describe(); });
  return made;
}

/// A copy or, if memory runs out, one with only the kind and the code.
inline fault copy_of(const fault& original) noexcept {
  fault made = fault_or_bare(original.kind, [&] { return original; });
  made.context = original.context;
  made.code = original.code;
  return made;
}

/// Whether a CUDA error leaves the context unusable. The codes are numbers, because older headers
/// lack some of the names.
constexpr bool is_sticky(int cuda_code) noexcept {
  for (const int sticky :
       {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    if (cuda_code == sticky) return true;
  }
  return false;
}

[[noreturn]] NCCLPP_COLD inline void throw_cuda_error(const std::string& message,
                                                      const error_context& context,
                                                      cudaError_t code) {
  if (is_sticky(code)) throw device_fault_error(message, context, code);
  if (code == cudaErrorMemoryAllocation) throw out_of_memory_error(message, context, code);
  throw cuda_error(message, context, code);
}

[[noreturn]] NCCLPP_COLD inline void throw_fault(const fault& f) {
  const auto nccl_code = [&] { return static_cast<ncclResult_t>(f.code); };
  switch (f.kind) {
    case fault_kind::timeout:
      throw timeout_error(f.message, f.context, f.suspects, f.world_suspects);
    case fault_kind::peer_lost:
      throw peer_lost_error(f.message, f.context, f.suspects, f.world_suspects);
    case fault_kind::mismatch:
      throw call_mismatch_error(f.message, f.context, f.suspects, f.world_suspects);
    case fault_kind::aborted:
      throw aborted_error(f.message, f.context, f.suspects, f.world_suspects);
    case fault_kind::transport:
      throw transport_error(f.message, f.context, nccl_code(), f.detail, f.suspects,
                            f.world_suspects);
    case fault_kind::nccl: throw nccl_error(f.message, f.context, nccl_code(), f.detail);
    case fault_kind::cuda: break;
  }
  throw_cuda_error(f.message, f.context, static_cast<cudaError_t>(f.code));
}

/// The reverse of throw_fault, for an exception from a CUDA or NCCL call.
NCCLPP_COLD inline fault fault_of(const std::exception& caught, const error_context& context) {
  fault made{fault_kind::aborted, no_memory_for_message, context};
  if (!if_memory_allows([&] { made.message = caught.what(); })) return made;
  // A group or a graph can span GPUs, so the error may come from another than that of `context`.
  if (const auto* own = dynamic_cast<const error*>(&caught)) {
    made.context.device = own->device().value_or(context.device);
  }
  if (const auto* cuda = dynamic_cast<const cuda_error*>(&caught)) {
    made.kind = fault_kind::cuda;
    made.code = cuda->code();
  } else if (const auto* nccl = dynamic_cast<const nccl_error*>(&caught)) {
    made.kind = fault_kind::nccl;
    made.code = nccl->code();
    made.detail = nccl->detail();
  } else if (const auto* transport = dynamic_cast<const transport_error*>(&caught)) {
    made.kind = fault_kind::transport;
    made.code = transport->code();
    made.detail = transport->detail();
  } else if (dynamic_cast<const timeout_error*>(&caught) != nullptr) {
    made.kind = fault_kind::timeout;
  }
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
