#pragma once

// PyTorch's process group, behind an interface that needs none of its headers.

#include <cstddef>
#include <memory>
#include <string>

namespace bench {

class process_group {
 public:
  struct settings {
    int rank;
    int size;
    int device;
    std::size_t count;       ///< The floats in each call.
    std::string store_path;  ///< A file that all ranks see, and that does not exist yet.
  };

  virtual ~process_group() = default;

  /// `async_op` is torch.distributed's: whether it runs on the group's stream or on the caller's.
  virtual void all_reduce(bool async_op) = 0;
  /// A coalesced send to itself and the matching receive.
  virtual void send_recv() = 0;
  [[nodiscard]] virtual std::string version() const = 0;
};

/// Null unless pytorch.cpp is linked in, as it is in ncclpp-bench-torch.
inline std::unique_ptr<process_group> (*make_process_group)(const process_group::settings&) =
    nullptr;

}  // namespace bench
