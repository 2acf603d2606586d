#pragma once

/// \file
/// The collective cases, as one rank sees them. Ranks may be threads, in which Catch2's assertions
/// cannot be used, so a case collects what it finds wrong.

#include <ncclpp/cuda/stream.hpp>
#include <string>
#include <vector>

#include "script.hpp"

namespace cases {

/// What owners and references of any Api have in common.
using any_communicator = nc::communicator_base;

struct participant {
  explicit participant(nc::communicator& member)
      : comm(member), rank(member.rank()), size(member.size()), device(member.device()) {}

  void expect(bool holds, const std::string& claim) {
    if (!holds) wrong.push_back("not so: " + claim);
  }

  /// Runs a script whose calls are on `stream`.
  void play(script& calls, nc::stream_ref stream) {
    calls.upload(device);
    for (std::size_t i = 0; i < calls.size(); ++i) calls.enqueue(i);
    comm.wait(stream);
    for (std::string& finding : calls.verify(stream)) wrong.push_back(std::move(finding));
  }

  /// The sum of rank + 1 over the ranks.
  [[nodiscard]] int triangle() const { return size * (size + 1) / 2; }

  nc::communicator& comm;
  const int rank;
  const int size;
  const nc::device device;
  std::vector<std::string> wrong;
};

/// Ranks that take turns on one GPU pay milliseconds for a call, so they run each case either in
/// place or out of place, in turn.
enum class placements { both, alternating };

// These add calls on the communicator's own stream.
void add_reductions(script& calls, const any_communicator& comm, placements which);
void add_movements(script& calls, const any_communicator& comm, placements which);
void add_empty_calls(script& calls, const any_communicator& comm);

void scale_by_factors(participant& self);
void fall_back_to_send_and_recv(participant& self);

void sum_512_doubles(participant& self);
void use_other_element_types(participant& self);
void reduce_host_values(participant& self);
void meet_at_a_barrier(participant& self);
void use_every_kind_of_stream(participant& self);
void use_every_kind_of_memory(participant& self);

void register_memory(participant& self);
void split_and_shrink(participant& self);
void borrow_the_handle(participant& self);
void join_a_raw_rank(participant& self);
void release_and_adopt(participant& self);
void send_to_self_alone(participant& self);

}  // namespace cases
