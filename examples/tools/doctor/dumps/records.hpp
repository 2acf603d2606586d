#pragma once

/// \file
/// What the files say. docs/reference.md describes the fields.

#include <ncclpp/collectives/call_kind.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

namespace doctor::dumps {

using rank_list = std::vector<int>;

/// Text in a word_pool. Equal words are equal pointers, and the empty word is null.
using word = const std::string*;

/// Holds once the few words that millions of calls repeat.
class word_pool {
 public:
  word add(const std::string& text) { return text.empty() ? nullptr : &*words_.insert(text).first; }

 private:
  std::unordered_set<std::string> words_;
};

struct call {
  std::uint64_t number = 0;
  std::uint64_t count = 0;
  std::int64_t time_us = 0;  ///< By the clock of its own host.
  std::int64_t gpu_ns = 0;   ///< 0 if unknown.
  word operation = nullptr;
  word type = nullptr;
  word reduction = nullptr;
  word file = nullptr;
  word state = nullptr;
  int peer = -1;
  int line = 0;
  /// An operation of a later release counts as local, so that it is not compared.
  ncclpp::detail::call_scope scope = ncclpp::detail::call_scope::local;
  bool uneven = false;
  bool one_sided = false;
  bool outgoing = false;  ///< Of a transfer: this is its sender.

  [[nodiscard]] bool is_collective() const {
    return scope == ncclpp::detail::call_scope::collective;
  }
  [[nodiscard]] bool is_transfer() const { return scope == ncclpp::detail::call_scope::transfer; }
  [[nodiscard]] bool completed() const { return *state == "completed"; }
  [[nodiscard]] bool unfinished() const {
    return *state == "issuing" || *state == "enqueued" || *state == "failed";
  }
};

/// One rank's account of a failure.
struct account {
  std::string world;  ///< Empty if unknown.
  int world_rank = -1;
  std::string failure;  ///< Empty if there is none.
  rank_list world_suspects;
};

/// The calls of one rank of one communicator. Release 0.1 wrote only the failure and the first
/// three fields below, besides the calls.
struct history : account {
  int rank = -1;
  int size = 0;
  int device = -1;
  std::string name;
  std::string id;
  rank_list members;
  std::string host;
  int pid = 0;
  std::optional<std::int64_t> waited_us;
  std::vector<call> calls;
};

/// A file that could be read.
struct document {
  std::string name;
  std::optional<account> first_failure;  ///< Only a dump has it.
  std::vector<history> histories;
};

struct skipped_file {
  std::string name;
  std::string reason;
};

/// A folder of files, in the order of their names.
struct evidence {
  word_pool words;
  std::vector<document> documents;
  std::vector<skipped_file> skipped;
};

}  // namespace doctor::dumps
