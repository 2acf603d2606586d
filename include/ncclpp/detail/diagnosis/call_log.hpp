#pragma once

/// \file
/// One rank's log of the calls on which it must agree with other ranks, with their rolling hashes.

#include <ncclpp/detail/base/threads.hpp>
#include <ncclpp/detail/diagnosis/bucket_log.hpp>
#include <ncclpp/detail/diagnosis/share_log.hpp>
#include <ncclpp/detail/runtime/peer_channel.hpp>

#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank's calls in one sequence. One ring buffer keeps the newest calls in full. Another keeps
/// *checkpoints*, which are the hashes at every 64th position, and reaches 32 times as far back.
class sequence_log {
 public:
  static constexpr std::uint64_t checkpoint_interval = 64;

  /// `capacity` is the number of calls kept in full, and must be a power of two.
  sequence_log(sequence which, std::size_t capacity) : which_{which}, capacity_{capacity} {}

  /// `whole` is the kind of the collective or launch that `call` is a part of, or else its own.
  void add(const noted_call& call, call_kind whole) {
    if (length_ == 0) {
      entries_.reset(new entry[capacity_]);
      checkpoints_.reset(new checkpoint[capacity_ / 2]);
    }
    const bool counts_must_match =
        has_data(call.kind) && !is_uneven(call.kind) && !is_one_sided(call.kind);
    hash_ = (hash_ ^ (counts_must_match ? call.count : 0)) * 0x9e3779b97f4a7c15 + call.place;
    hash_ = (hash_ ^ (hash_ >> 32) ^ signature_of(call)) * 0xd6e8feb86659fd93;
    hash_ ^= hash_ >> 32;
    const auto hash = static_cast<std::uint32_t>(hash_);
    entry_at(++length_) = {call.number,
                           call.count,
                           call.time.time_since_epoch().count(),
                           call.where.file,
                           call.where.line,
                           call.peer,
                           hash,
                           call.kind,
                           whole,
                           call.type,
                           call.reduction};
    if (length_ % checkpoint_interval == 0) checkpoint_at(length_) = {call.number, hash};
  }

  [[nodiscard]] sequence which() const noexcept { return which_; }
  [[nodiscard]] std::uint64_t length() const noexcept { return length_; }
  [[nodiscard]] sample head() const { return sample_at(length_); }

  [[nodiscard]] bool grown_since(clock::time_point time) const noexcept {
    return length_ > 0 && is_after(length_, time);
  }

  /// The head as it was at `time`, or the oldest call that is kept in full if that is later.
  [[nodiscard]] sample head_at(clock::time_point time) const {
    std::uint64_t low = length_ > capacity_ ? oldest(capacity_) : 0;
    for (std::uint64_t high = length_; low < high;) {
      const std::uint64_t middle = high - (high - low) / 2;
      if (is_after(middle, time)) {
        high = middle - 1;
      } else {
        low = middle;
      }
    }
    return sample_at(low);
  }

  /// Appends a sample for each position in `wanted` that is kept in full or has a checkpoint.
  NCCLPP_COLD void read(log_request::range wanted, bool with_calls,
                        lean_vector<sample>& out) const {
    const std::uint64_t first = oldest(capacity_ / 2 * checkpoint_interval);
    const std::uint64_t last = (std::min)(wanted.last, length_);
    for (std::uint64_t position = (std::max)(wanted.first, first); position <= last; ++position) {
      if (position >= oldest(capacity_)) {
        out.push_back(sample_at(position));
        if (with_calls) out.back().call = call_at(position);
      } else if (position % checkpoint_interval == 0) {
        const checkpoint& kept = checkpoint_at(position);
        out.push_back({which_, position, kept.number, kept.hash});
      }
    }
  }

  /// The first of the newest `count` positions.
  [[nodiscard]] std::uint64_t oldest(std::uint64_t count) const noexcept {
    return length_ > count ? length_ - count + 1 : 1;
  }

  std::uint64_t version = 0;  ///< The version of the `call_log` when this sequence last grew.

 private:
  // These have no initialisers, so that the pages of a ring are not touched until they are used.
  struct entry {
    std::uint64_t number;
    std::size_t count;
    clock::rep time;  // The calls of one group have the same time.
    const char* file;
    int line;
    int peer;
    std::uint32_t hash;
    call_kind kind;
    call_kind whole;
    datatype type;
    reduction_kind reduction;
  };
  struct checkpoint {
    std::uint64_t number;
    std::uint32_t hash;
  };

  // Packs everything except the count that must be equal on all ranks of the sequence.
  static std::uint64_t signature_of(const call_record& call) noexcept {
    const auto kind = static_cast<std::uint64_t>(call.kind) + 1;
    const auto type = static_cast<std::uint64_t>(call.type) + 1;
    if (is_transfer(call.kind)) return is_one_sided(call.kind) ? 1 : type << 8;
    if (!has_data(call.kind)) return kind;
    return kind | type << 8 | static_cast<std::uint64_t>(call.reduction) << 16 |
           static_cast<std::uint64_t>(call.peer) << 32;
  }

  entry& entry_at(std::uint64_t position) const noexcept {
    return entries_[position & (capacity_ - 1)];
  }

  checkpoint& checkpoint_at(std::uint64_t position) const noexcept {
    return checkpoints_[position / checkpoint_interval & (capacity_ / 2 - 1)];
  }

  bool is_after(std::uint64_t position, clock::time_point time) const noexcept {
    return entry_at(position).time > time.time_since_epoch().count();
  }

  sample sample_at(std::uint64_t position) const {
    if (position == 0) return {which_};
    return {which_, position, entry_at(position).number, entry_at(position).hash};
  }

  call_summary call_at(std::uint64_t position) const {
    const entry& kept = entry_at(position);
    const call_record call{kept.number, kept.count, {kept.file, kept.line}, {}, kept.peer,
                           kept.kind,   kept.type,  kept.reduction};
    if (kept.whole == call_kind::graph_launch) return call_summary::of_replayed(call);
    return kept.whole == kept.kind ? call_summary::of(call)
                                   : call_summary::of_part(call, kept.whole);
  }

  sequence which_;
  std::size_t capacity_;
  std::unique_ptr<entry[]> entries_;  // Both are null until the first call.
  std::unique_ptr<checkpoint[]> checkpoints_;
  std::uint64_t length_ = 0;
  std::uint64_t hash_ = 0;
};

/// The logs of all the sequences that one rank takes part in, and of its shares. Thread-safe.
class call_log {
 public:
  /// How many collectives are kept in full.
  static constexpr std::size_t ring_size = 16384;

  call_log(int rank, int size) : rank_{rank}, shares_{rank, size} {
    // Pairs get smaller rings in larger jobs, so that together they take a few megabytes at most.
    while (pair_ring_ > 64 && pair_ring_ * static_cast<std::size_t>(size) > 65536) pair_ring_ /= 2;
    log_of({});
  }

  /// See `peer_channel::note`. For `position_to_confirm`, the calls of one `note` are one group.
  void note(const noted_call* first, std::size_t count, std::size_t stride) {
    const std::lock_guard lock{mutex_};
    ++version_;
    const auto* bytes = reinterpret_cast<const char*>(first);
    const auto at = [&](std::size_t i) -> const noted_call& {
      return *reinterpret_cast<const noted_call*>(bytes + i * stride);
    };
    for (std::size_t i = 0; i < count;) {
      const noted_call& call = at(i++);
      // Its settings go in front of it. A rank that lacks one then differs as soon as it has made
      // the call, and not only at its next.
      for (; i < count && at(i).kind == call_kind::setting; ++i) add_collective(at(i), call.kind);
      add(call);
    }
  }

  /// See `peer_channel::note_tensors`.
  void note_tensors(const tensor_list& tensors) {
    const std::lock_guard lock{mutex_};
    buckets_.remember(tensors);
  }

  /// The heads that have moved since `version`, which starts at 0 and is brought up to date.
  lean_vector<sample> heads_since(std::uint64_t& version) const {
    lean_vector<sample> heads;
    const std::lock_guard lock{mutex_};
    for (const sequence_log& log : logs_) {
      if (log.version > version) heads.push_back(log.head());
    }
    version = version_;
    return heads;
  }

  /// The heads as they were at `time`, of the sequences that have grown since, sorted by sequence.
  [[nodiscard]] lean_vector<sample> heads_at(clock::time_point time) const {
    lean_vector<sample> heads;
    const std::lock_guard lock{mutex_};
    for (const auto& [key, index] : index_) {
      if (logs_[index].grown_since(time)) heads.push_back(logs_[index].head_at(time));
    }
    return heads;
  }

  [[nodiscard]] bool changed_since(std::uint64_t version) const {
    const std::lock_guard lock{mutex_};
    return version_ != version;
  }

  [[nodiscard]] NCCLPP_COLD log_excerpt answer(const log_request& request) const {
    log_excerpt out{request.which, request.serial};
    const std::lock_guard lock{mutex_};
    const auto found = index_.find(request.which.key());
    for (std::size_t i = 0; found != index_.end() && i < request.ranges.size(); ++i) {
      logs_[found->second].read(request.ranges[i], request.with_calls, out.samples);
    }
    buckets_.describe_last(out);
    return out;
  }

  /// The rank's balance, with the answers to whichever of the two requests are set. Nothing if
  /// there is neither a share nor a request.
  [[nodiscard]] std::optional<share_report> shares(const std::optional<share_request>& request,
                                                   const share_limits* tail_after) const {
    const std::lock_guard lock{mutex_};
    if (shares_.length() == 0 && !request) return std::nullopt;
    share_report out{shares_.length(), shares_.balance()};
    if (request) out.answer = shares_.answer(*request);
    if (tail_after != nullptr) out.tail.reset(new const share_tail{shares_.tail(*tail_after)});
    return out;
  }

  /// The last calls of each sequence. The analyzer reads these once it can no longer ask the rank.
  [[nodiscard]] NCCLPP_COLD lean_vector<log_excerpt> tails() const {
    lean_vector<log_excerpt> out;
    const std::lock_guard lock{mutex_};
    for (const sequence_log& log : logs_) {
      out.push_back({log.which()});
      if (out.size() > 1024) continue;  // This bounds the size of the message.
      const std::uint64_t first = log.oldest(log.which().is_pair() ? 8 : 64);
      log.read({first, log.length()}, true, out.back().samples);
      buckets_.describe_last(out.back());
    }
    return out;
  }

  /// The position that all ranks must reach before a strict rank may enqueue its calls: the first
  /// collective of the newest group that is not being captured. Waiting for the group's last one
  /// could deadlock with a rank that makes the same calls one at a time.
  [[nodiscard]] std::uint64_t position_to_confirm() const {
    const std::lock_guard lock{mutex_};
    return position_to_confirm_;
  }

  /// The number of the newest collective.
  [[nodiscard]] std::uint64_t collectives() const {
    const std::lock_guard lock{mutex_};
    return logs_[0].head().number;
  }

  [[nodiscard]] std::uint64_t launches() const {
    const std::lock_guard lock{mutex_};
    return launches_;
  }

 private:
  void add(const noted_call& call) {
    if (!call.part) {
      whole_ = call.kind;
      if (has_shares(whole_)) shares_.begin(call);
    } else if (has_shares(whole_)) {
      return add_share(call);
    } else if (!is_uneven(whole_)) {
      return;  // The record of the whole collective already has all that must be compared.
    }
    if (is_collective(call.kind)) {
      add_collective(call, whole_);
    } else if (is_transfer(call.kind) && call.peer != rank_) {
      sequence pair =
          is_outgoing(call.kind) ? sequence{rank_, call.peer} : sequence{call.peer, rank_};
      if (is_one_sided(call.kind)) {
        if (call.state == call_state::captured) return;  // Only a launch signals.
        pair.carries = call.replayed ? traffic::signals_of_graphs : traffic::signals;
      }
      append(log_of(pair), call, whole_);
    } else if (call.kind == call_kind::graph_launch) {
      ++launches_;
    }
  }

  void add_collective(const noted_call& call, call_kind whole) {
    sequence_log& log = logs_[0];
    buckets_.add(log.length() + 1, call.place);
    if (log.version != version_ && call.state != call_state::captured) {
      position_to_confirm_ = log.length() + 1;
    }
    append(log, call, whole);
  }

  void append(sequence_log& log, const noted_call& call, call_kind whole) const {
    log.add(call, call.replayed ? call_kind::graph_launch : whole);
    log.version = version_;
  }

  void add_share(const noted_call& part) {
    if (part.count == 0 || part.peer == rank_) return;
    const bool sends = part.kind == call_kind::send;
    const auto found =
        index_.find((sends ? sequence{rank_, part.peer} : sequence{part.peer, rank_}).key());
    shares_.add(part, found != index_.end() ? logs_[found->second].length() : 0);
  }

  sequence_log& log_of(sequence which) {
    const std::uint64_t key = which.key();
    if (const auto found = index_.find(key); found != index_.end()) return logs_[found->second];
    logs_.push_back({which, which.is_pair() ? pair_ring_ : ring_size});
    index_[key] = logs_.size() - 1;
    return logs_.back();
  }

  int rank_;
  std::size_t pair_ring_ = ring_size;
  mutable spin_lock mutex_;
  lean_vector<sequence_log> logs_;  // The collectives come first.
  index_map index_;                 // From the key of a sequence to its place in logs_.
  share_log shares_;
  bucket_log<ring_size> buckets_;
  std::uint64_t version_ = 0;  // Incremented by each `note`.
  std::uint64_t position_to_confirm_ = 0;
  std::uint64_t launches_ = 0;
  call_kind whole_ = call_kind::init;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
