#pragma once

#include "collectives.hpp"
#include "world.hpp"

namespace bench {

/// One rank's part in a trial, which can be made through ncclpp or raw.
class call {
 public:
  /// Its spans lie in `input` and `output`, or in place both in `output`.
  call(const trial& run, const local_rank& who, const nc::any_span& input,
       const nc::any_span& output, bool in_place);

  void through_ncclpp() const;
  void raw() const;

  /// Loads the reference input, and fills the output with garbage.
  void prepare(unsigned seed) const;
  /// How many elements of the output differ from the reference.
  [[nodiscard]] std::size_t count_wrong(unsigned seed) const;

  [[nodiscard]] const local_rank& who() const { return who_; }

 private:
  void raw_transfers() const;

  trial run_;
  local_rank who_;
  nc::any_span in_;
  nc::any_span out_;
  std::size_t count_;
  nc::reduction op_;
  int next_;
  int previous_;
  bool nccl_has_gather_;  ///< And scatter and all-to-all.
};

}  // namespace bench
