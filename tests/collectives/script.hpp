#pragma once

#include <functional>
#include <ncclpp/cuda/any_span.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/team.hpp>
#include <optional>
#include <string>
#include <vector>

#include "reference.hpp"

namespace cases {

namespace nc = ncclpp;
using reference::words;

/// One rank's part in a list of calls. All their buffers are oddly placed sub-ranges of one arena,
/// which is compared as a whole afterwards: so the ranks meet only once, and a call that writes to
/// its input or beside its output is caught.
class script {
 public:
  using call = std::function<void(nc::any_span in, nc::any_span out)>;

  struct buffers {
    nc::datatype type;
    words input;
    words output;
    /// In place: where the smaller buffer starts in the larger.
    std::optional<std::size_t> in_place_at = {};
    /// False where the output must stay as it was.
    bool written = true;
  };

  void add(std::string name, const buffers& data, call body);
  [[nodiscard]] std::size_t size() const { return steps_.size(); }

  void upload(nc::device on);
  void enqueue(std::size_t index);
  /// Waits for the stream, and describes each call that went wrong.
  [[nodiscard]] std::vector<std::string> verify(nc::stream_ref stream) const;

 private:
  struct step {
    std::string name;
    nc::datatype type;
    std::size_t in, in_count, out, out_count;
    std::size_t end;
    call body;
  };

  std::size_t reserve(std::size_t count, std::size_t element_size);

  std::vector<step> steps_;
  std::vector<unsigned char> before_;
  std::vector<unsigned char> after_;
  nc::device_buffer<unsigned char> arena_;
};

}  // namespace cases
