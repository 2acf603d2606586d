#pragma once

/// \file
/// Moves values whose types and lengths the other ranks do not know in advance.
///
/// The first collective has the same size whatever the ranks pass, so it cannot hang on a mismatch.
/// It brings each rank an *opening* from every rank, which describes the value and holds its first
/// bytes. All ranks therefore refuse alike, and agree on the collectives that carry the rest.

#include <ncclpp/detail/call/host_calls.hpp>

NCCLPP_BEGIN_NAMESPACE

/// The most bytes that one host value may have: 256 MiB.
inline constexpr std::size_t max_value_size = std::size_t{1} << 28U;

namespace detail {

/// Which bytes go to whom, and the NCCL collectives that take them there.
struct value_route {
  const call_descriptor& first;  ///< Brings each rank a part from every rank.
  host_calls::collective submit_first;
  const call_descriptor& rest;
  host_calls::collective submit_rest;
  std::size_t values;  ///< That this rank passes: one, or one for each rank.
  int root = -1;       ///< The only rank whose value counts, if there is one.
};

struct value_type {
  std::uint64_t hash;
  std::string_view name;
};

template <class = void>  // Compiled only where it is used.
class value_exchange {
 public:
  /// Gives the bytes of one of this rank's values. They stay valid until it is called again.
  using source = function_ref<std::string_view(std::size_t index)>;
  /// Takes the next bytes of a rank's value, which has `length` bytes in all.
  using sink = function_ref<void(std::size_t rank, std::size_t length, std::string_view bytes)>;

  value_exchange(const shared_state& state, const stream_info& stream, const value_route& route,
                 const error_context& context)
      : calls_(state, stream, context),
        comm_(*state),
        ranks_(static_cast<std::size_t>(comm_.size)),
        route_(route),
        context_(context) {}

  void run(value_type type, source sent, sink received) {
    exchange_openings(type, sent);
    std::size_t longest = 0;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      if (!opening_of(rank).agrees(opening_of(0))) fail_for_mismatch(type);
    }
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const std::size_t length = opening_of(rank).longest;
      if (length > longest) longest = length;
      if (length <= max_value_size) continue;
      refuse<size_error>(context_, "rank ", rank, " passed a value of ", length,
                         " bytes, and the limit is ", max_value_size);
    }
    try {
      for (std::size_t rank = 0; rank < ranks_; ++rank) {
        const opening from = opening_of(rank);
        received(rank, from.length,
                 std::string_view{from.bytes, sizeof from.bytes}.substr(0, from.length));
      }
      for (std::size_t done = sizeof(opening::bytes); done < longest;) {
        done += exchange_more(done, longest - done, sent, received);
      }
    } catch (const std::exception& caught) {
      // The other ranks go on to collectives that this one will not make.
      if (comm_.owner != nullptr) comm_.owner->diagnose_and_fail(comm_, fault_of(caught, context_));
      throw;
    }
  }

 private:
  struct opening {
    std::uint64_t type;
    std::uint64_t length;
    std::uint64_t longest;  // Of all the sender's values.
    std::int32_t root;
    std::int32_t world_rank;
    char bytes[96];

    [[nodiscard]] bool agrees(const opening& other) const noexcept {
      return type == other.type && root == other.root;
    }
  };

  // What one collective brings a rank at most. It bounds the staging memory.
  static constexpr std::size_t bytes_at_once = std::size_t{1} << 22U;

  [[nodiscard]] opening opening_of(std::size_t rank) const noexcept {
    opening found;
    std::memcpy(&found, openings_.data() + rank * sizeof found, sizeof found);
    return found;
  }

  [[nodiscard]] bool sends() const noexcept { return route_.root < 0 || route_.root == comm_.rank; }

  void exchange_openings(value_type type, source sent) {
    std::size_t longest = 0;
    for (std::size_t i = 0; sends() && i < route_.values; ++i) {
      if (const std::size_t length = sent(i).size(); length > longest) longest = length;
    }
    std::string own;
    for (std::size_t i = 0; i < route_.values; ++i) {
      const std::string_view value = sends() ? sent(i) : std::string_view{};
      opening made{type.hash, value.size(), longest, route_.root, comm_.world_rank, {}};
      value.copy(made.bytes, sizeof made.bytes);
      own.append(reinterpret_cast<const char*>(&made), sizeof made);
    }
    openings_ = calls_.run(route_.first, route_.submit_first, own, ranks_ * sizeof(opening));
  }

  /// Moves the bytes from `done` on of every value, padded to one width, which it returns.
  std::size_t exchange_more(std::size_t done, std::size_t left, source sent, sink received) const {
    const std::size_t senders = route_.root < 0 ? ranks_ : 1;
    const std::size_t most = bytes_at_once / senders / 16 * 16 + 16;
    const std::size_t width = left < most ? left : most;
    std::string own(sends() ? route_.values * width : 0, '\0');
    for (std::size_t i = 0; sends() && i < route_.values; ++i) {
      const std::string_view value = sent(i);
      if (value.size() > done) value.copy(&own[i * width], width, done);
    }
    const std::string all = calls_.run(route_.rest, route_.submit_rest, own, senders * width);
    for (std::size_t i = 0; i < senders; ++i) {
      const std::size_t rank = route_.root < 0 ? i : static_cast<std::size_t>(route_.root);
      const std::size_t length = opening_of(rank).length;
      if (length <= done) continue;
      received(rank, length,
               std::string_view{all}.substr(i * width, width).substr(0, length - done));
    }
    return width;
  }

  /// The suspects are all but the largest side, or all in a tie.
  [[noreturn]] NCCLPP_COLD void fail_for_mismatch(value_type type) const {
    std::size_t usual = 0;
    std::size_t most = 0;
    bool tie = false;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const opening own = opening_of(rank);
      if (most != 0 && own.agrees(opening_of(usual))) continue;
      std::size_t alike = 0;
      for (std::size_t other = 0; other < ranks_; ++other) alike += own.agrees(opening_of(other));
      if (alike < most) continue;
      tie = alike == most;
      if (!tie) usual = rank;
      most = alike;
    }

    fault found{fault_kind::mismatch, {}, context_};
    std::size_t odd = usual;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const opening own = opening_of(rank);
      const bool differs = !own.agrees(opening_of(usual));
      if (differs && odd == usual) odd = rank;
      if (!differs && !tie) continue;
      found.suspects.push_back(static_cast<int>(rank));
      auto place = found.world_suspects.end();
      while (place != found.world_suspects.begin() && place[-1] > own.world_rank) --place;
      found.world_suspects.insert(place, own.world_rank);
    }
    found.message = describe_mismatch(type, usual, odd);
    if (comm_.owner != nullptr) comm_.owner->diagnose_and_fail(comm_, found);
    comm_.throw_if_unusable(context_);
    throw_fault(found);
  }

  /// Every rank has seen the mismatch, so they can still tell each other the names of their types.
  [[nodiscard]] std::string describe_mismatch(value_type type, std::size_t one,
                                              std::size_t other) const {
    constexpr std::size_t width = sizeof(opening);
    std::string own = printable(type.name, width / 4 * 3);
    if (route_.root >= 0) own += text(" with root ", route_.root);
    own.resize(width, ' ');
    std::string copies;
    for (std::size_t i = 0; i < route_.values; ++i) copies += own;
    const std::string all = calls_.run(route_.first, route_.submit_first, copies, ranks_ * width);
    const auto passed = [&](std::size_t rank) {
      return printable(trimmed(std::string_view{all}.substr(rank * width, width)));
    };
    return text("Ranks disagree on the ",
                opening_of(one).type != opening_of(other).type ? "type" : "root", " of ",
                context_.operation, " at ", context_.where, ". Rank ", one, " passed ", passed(one),
                ", and rank ", other, " passed ", passed(other), '.');
  }

  const host_calls calls_;
  comm_state& comm_;
  const std::size_t ranks_;
  const value_route& route_;
  const error_context context_;
  std::string openings_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
