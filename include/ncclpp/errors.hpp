#pragma once

/// \file
/// The exceptions that ncclpp throws, and `result`, which holds one instead of throwing it.

#include <ncclpp/detail/base/utility.hpp>

#include <cuda_runtime_api.h>
#include <nccl.h>

// The other headers include this one, and do not repeat these.
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE

/// A place in the caller's source. Functions take one as a defaulted last argument; a wrapper of
/// your own can do the same and pass it on, so that errors name *its* caller.
struct call_site {
  const char* file = "";  ///< The path, as the compiler was given it.
  int line = 0;           ///< From 1, or 0 if unknown.

  /// As a default argument, the place of the call.
  static constexpr call_site current(const char* file = __builtin_FILE(),
                                     int line = __builtin_LINE()) noexcept {
    return {file, line};
  }
};

/// What was being done when an error arose.
struct error_context {
  const char* operation = "";  ///< A string literal, such as "all_reduce".
  call_site where = {};        ///< The caller's file and line.
  int rank = -1;               ///< Negative if unknown.
  int device = -1;             ///< Negative if unknown.
};

namespace detail {

/// `where`, or nothing if it lies in the standard library. That is where emplace_back, make_unique
/// and their like call a constructor from, and their own caller cannot be known.
inline call_site in_program(call_site where) noexcept {
  const bool standard =
      where.line != 0 && (__builtin_strstr(where.file, "/include/c++/") != nullptr ||
                          __builtin_strstr(where.file, "/include/g++-") != nullptr);
  return standard ? call_site{} : where;
}

/// A member of every error, through which a destructor can tell what is unwinding it. C++ itself
/// gives an exception only to a handler.
class error_in_flight {
 public:
  explicit error_in_flight(const std::string& message) noexcept {
    newest_ = this;
    message_[message.copy(message_, sizeof message_ - 1)] = '\0';
  }
  error_in_flight(const error_in_flight&) noexcept = default;
  error_in_flight& operator=(const error_in_flight&) noexcept = default;
  ~error_in_flight() {
    if (newest_ == this) newest_ = nullptr;
  }

  /// The start of the message of this thread's newest error. Empty if that no longer exists.
  static const char* message() noexcept { return newest_ != nullptr ? message_ : ""; }

 private:
  NCCLPP_SHARED static inline thread_local const error_in_flight* newest_ = nullptr;
  NCCLPP_SHARED static inline thread_local char message_[400] = {};
};

}  // namespace detail

/// The base of everything that ncclpp throws, std::bad_alloc aside.
class NCCLPP_SHARED error : public std::runtime_error {
 public:
  /// `message` becomes what().
  NCCLPP_COLD error(const std::string& message, const error_context& context)
      : std::runtime_error(message), context_(context), in_flight_(message) {}

  /// \cond
  error(const error&) = default;
  error& operator=(const error&) = default;
  // It is not inlined into the destructors of all the other errors.
  NCCLPP_COLD ~error() override = default;
  /// \endcond

  /// The call that failed, such as "all_reduce".
  [[nodiscard]] std::string_view operation() const noexcept { return context_.operation; }
  /// The caller's file and line. Unknown for an object that emplace_back or the like constructs.
  [[nodiscard]] call_site where() const noexcept { return detail::in_program(context_.where); }
  /// The rank that saw the error, which need not be the rank at fault.
  [[nodiscard]] std::optional<int> rank() const noexcept { return known(context_.rank); }
  /// The index of the GPU involved.
  [[nodiscard]] std::optional<int> device() const noexcept { return known(context_.device); }

 private:
  static std::optional<int> known(int value) noexcept {
    return value < 0 ? std::nullopt : std::optional<int>{value};
  }

  error_context context_;
  detail::error_in_flight in_flight_;
};

/// A CUDA runtime call failed.
class NCCLPP_SHARED cuda_error : public error {
 public:
  /// `message` becomes what().
  cuda_error(const std::string& message, const error_context& context, cudaError_t code)
      : error(message, context), code_(code) {}

  /// What CUDA returned.
  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

/// An allocation did not fit.
class NCCLPP_SHARED out_of_memory_error : public cuda_error {
 public:
  using cuda_error::cuda_error;
};

/// A sticky fault, such as an illegal address. The process must restart to use the GPU again.
class NCCLPP_SHARED device_fault_error : public cuda_error {
 public:
  using cuda_error::cuda_error;
};

/// An NCCL call failed.
class NCCLPP_SHARED nccl_error : public error {
 public:
  /// `message` becomes what().
  nccl_error(const std::string& message, const error_context& context, ncclResult_t code,
             std::string detail)
      : error(message, context), code_(code), detail_(std::move(detail)) {}

  /// What NCCL returned.
  [[nodiscard]] ncclResult_t code() const noexcept { return code_; }
  /// NCCL's last warning in this process. A hint only: it may be about an earlier call.
  [[nodiscard]] const std::string& detail() const noexcept { return detail_; }

 private:
  ncclResult_t code_;
  std::string detail_;
};

/// The call was refused. Nothing was enqueued, and the communicator still works.
class NCCLPP_SHARED usage_error : public error {
 public:
  using error::error;
};

/// A buffer or stream belongs to another GPU.
class NCCLPP_SHARED device_mismatch_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// A size does not fit the call, or overflows.
class NCCLPP_SHARED size_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// A pointer is null, misaligned, or to memory that a GPU cannot reach.
class NCCLPP_SHARED pointer_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// Input and output overlap, and not in the call's in-place form.
class NCCLPP_SHARED overlap_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// A root or peer is not a rank of the communicator.
class NCCLPP_SHARED rank_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// The communicator has failed for good, and the outputs of its unfinished calls are garbage.
class NCCLPP_SHARED comm_error : public error {
 public:
  /// `message` becomes what().
  comm_error(const std::string& message, const error_context& context,
             std::vector<int> suspects = {}, std::vector<int> world_suspects = {})
      : error(message, context),
        suspects_(std::move(suspects)),
        world_suspects_(std::move(world_suspects)) {}

  /// The ranks at fault, in ascending order, as the communicator whose call threw numbers them.
  /// Empty where that cannot be known, or the cause lies outside that communicator.
  [[nodiscard]] const std::vector<int>& suspects() const noexcept { return suspects_; }

  /// The root cause as world ranks, in ascending order, whichever communicator it lies in. Empty
  /// where no rank is at fault, or that cannot be known.
  [[nodiscard]] const std::vector<int>& world_suspects() const noexcept { return world_suspects_; }

 private:
  std::vector<int> suspects_;
  std::vector<int> world_suspects_;
};

/// Turns a deadline off.
inline constexpr std::chrono::milliseconds no_timeout = (std::chrono::milliseconds::max)();

/// A deadline passed.
class NCCLPP_SHARED timeout_error : public comm_error {
 public:
  using comm_error::comm_error;
};

/// Another rank crashed, failed or left while this one needed it.
class NCCLPP_SHARED peer_lost_error : public comm_error {
 public:
  using comm_error::comm_error;
};

/// The ranks disagree on a call's operation, count, type, reduction, root, configuration or order.
class NCCLPP_SHARED call_mismatch_error : public comm_error {
 public:
  using comm_error::comm_error;
};

/// This process aborted the communicator.
class NCCLPP_SHARED aborted_error : public comm_error {
 public:
  using comm_error::comm_error;
};

/// NCCL reported an asynchronous error, as a rule from the network.
class NCCLPP_SHARED transport_error : public comm_error {
 public:
  /// `message` becomes what().
  transport_error(const std::string& message, const error_context& context, ncclResult_t code,
                  std::string detail, std::vector<int> suspects = {},
                  std::vector<int> world_suspects = {})
      : comm_error(message, context, std::move(suspects), std::move(world_suspects)),
        code_(code),
        detail_(std::move(detail)) {}

  /// What NCCL reported.
  [[nodiscard]] ncclResult_t code() const noexcept { return code_; }
  /// NCCL's last warning in this process. A hint only: it may be about an earlier call.
  [[nodiscard]] const std::string& detail() const noexcept { return detail_; }

 private:
  ncclResult_t code_;
  std::string detail_;
};

/// The ranks of a job could not find each other, or disagree on what the job is.
class NCCLPP_SHARED rendezvous_error : public error {
 public:
  /// `message` becomes what().
  rendezvous_error(const std::string& message, const error_context& context,
                   std::vector<int> suspects = {})
      : error(message, context), suspects_(std::move(suspects)) {}

  /// The ranks that never arrived or do not fit, in ascending order.
  [[nodiscard]] const std::vector<int>& suspects() const noexcept { return suspects_; }

 private:
  std::vector<int> suspects_;
};

/// The NCCL or GPU in use lacks a feature. The message names what is needed and what was found.
class NCCLPP_SHARED unsupported_error : public error {
 public:
  using error::error;
};

/// What `try_create` returns: a value, or the error that its constructor would have thrown.
template <class T>
class [[nodiscard]] result {
 public:
  /// Whether there is a value.
  [[nodiscard]] bool has_value() const noexcept { return value_.has_value(); }
  /// Whether there is a value.
  explicit operator bool() const noexcept { return has_value(); }

  /// The value. Throws the error, with its own type, if there is none.
  T& value() & {
    if (!value_) std::rethrow_exception(exception_);
    return *value_;
  }
  /// \copydoc value()&
  const T& value() const& {
    if (!value_) std::rethrow_exception(exception_);
    return *value_;
  }
  /// \copydoc value()&
  T value() && { return std::move(value()); }
  /// \copydoc value()&
  T& operator*() & { return value(); }
  /// \copydoc value()&
  const T& operator*() const& { return value(); }
  /// \copydoc value()&
  T operator*() && { return std::move(value()); }
  /// \copydoc value()&
  T* operator->() { return &value(); }
  /// \copydoc value()&
  const T* operator->() const { return &value(); }

  /// The error, valid while this result lives. Throws usage_error if there is a value.
  [[nodiscard]] const ncclpp::error& error(call_site where = call_site::current()) const {
    if (error_ == nullptr) throw usage_error("this result holds no error", {"error", where});
    return *error_;
  }

 private:
  friend detail::access;

  result() = default;

  /// Calls `make`, and keeps what it returns or the ncclpp::error that it throws.
  template <class Make>
  static result of(Make&& make) {
    result made;
    try {
      made.value_.emplace(std::forward<Make>(make)());
    } catch (const ncclpp::error& thrown) {
      made.exception_ = std::current_exception();
      made.error_ = &thrown;
    }
    return made;
  }

  std::optional<T> value_;
  std::exception_ptr exception_;  // keeps *error_ alive
  const ncclpp::error* error_ = nullptr;
};

NCCLPP_END_NAMESPACE
