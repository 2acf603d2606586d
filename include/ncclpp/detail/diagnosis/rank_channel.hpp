#pragma once

/// \file
/// The `peer_channel` of teams and jobs alike. They differ in the venue.

#include <ncclpp/detail/diagnosis/rank_reporter.hpp>

#include <atomic>
#include <memory>
#include <string>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Carries the messages between witnesses and referees, for a communicator and its descendants.
/// It stops when the last of their channels lets go of it. Thread-safe.
class venue {
 public:
  virtual ~venue() = default;

  /// Serves `rank` of the communicator `id` until it has `dropped`.
  virtual void admit(std::uint64_t id, std::shared_ptr<witness> rank) = 0;

  /// A witness has something to say.
  virtual void rouse() = 0;

  /// The same, but takes no lock that is held while a member is called.
  virtual void rouse_later() noexcept = 0;

  /// Whether all the ranks live in this process.
  [[nodiscard]] virtual bool is_team() const noexcept = 0;
};

/// The first communicator of a venue has the id 0.
constexpr std::uint64_t child_id(std::uint64_t parent, std::uint64_t tag) noexcept {
  std::uint64_t id = (parent + 0x9e3779b97f4a7c15) * 0xd6e8feb86659fd93;
  id = (id ^ (id >> 32) ^ tag) * 0xd6e8feb86659fd93;
  return id ^ (id >> 32);
}

class refereed_channel final : public peer_channel {
 public:
  /// Without a venue, the rank is alone and nothing is recorded.
  refereed_channel(std::shared_ptr<venue> place, std::uint64_t id, int rank, int size,
                   std::optional<call_check> check)
      : venue_{size > 1 ? std::move(place) : nullptr}, id_{id} {
    if (!venue_) return;
    witness_ = std::make_shared<witness>(rank, size, check);
    venue_->admit(id, witness_);
  }
  refereed_channel(const refereed_channel&) = delete;
  refereed_channel& operator=(const refereed_channel&) = delete;

  ~refereed_channel() override {
    if (!venue_) return;
    witness_->amend([&](stance& own) {
      if (!own.left && !own.failure) own.failure = abandoned_;
      own.left = own.dropped = true;
      own.bid.reset();
    });
    venue_->rouse_later();
  }

  void attach(std::weak_ptr<channel_member> member) override {
    if (venue_) witness_->attach(std::move(member));
  }

  void note(const noted_call* first, std::size_t count, std::size_t stride) override {
    if (venue_) witness_->calls().note(first, count, stride);
  }

  void confirm() override {
    if (!venue_) return;
    const std::uint64_t up_to = witness_->calls().meeting_point();
    say([&](stance& own) {
      ++own.confirm;
      own.confirm_up_to = up_to;
    });
    const auto answered = [](const rulings& told, const stance& own) {
      return told.confirmed >= own.confirm || told.verdict || own.failure;
    };
    while (!witness_->await(milliseconds{50}, answered)) {
      const std::shared_ptr<channel_member> member = witness_->member();
      if (!member || member->failed()) return;
    }
  }

  void note_native() override {
    if (!venue_ || witness_->check().value_or(call_check::off) != call_check::off) return;
    if (witness_->state().hidden) return;
    witness_->amend([](stance& own) { own.hidden = true; });
    venue_->rouse_later();
  }

  fault explain(const fault& seen) override {
    if (!venue_ || witness_->state().left) return seen;
    say([&](stance& own) { own.complaint = std::make_shared<const fault>(seen); });
    witness_->await(milliseconds{290}, [](const rulings& told, const stance&) {
      return told.verdict || told.unexplained;
    });
    const std::shared_ptr<const fault> verdict = witness_->told().verdict;
    if (!verdict) return seen;
    fault own = *verdict;
    own.context = seen.context;
    return own;
  }

  std::string waiting_for() override { return look_ahead().waiting_for; }

  void announce(const fault& cause) override {
    if (!venue_ || witness_->state().left || witness_->told().verdict) return;
    say([&](stance& own) {
      if (!own.failure) own.failure = std::make_shared<const fault>(cause);
    });
    // The referee may be this very process, so only its answer shows that the news is out.
    witness_->await(milliseconds{150},
                    [](const rulings& told, const stance&) { return told.verdict != nullptr; });
  }

  void await_release() override {
    if (!venue_ || witness_->state().left) return;
    say([](stance& own) { own.ready = true; });
    witness_->await(warning_patience,
                    [](const rulings& told, const stance&) { return told.release; });
  }

  void leave() override {
    if (!venue_) return;
    say([](stance& own) {
      own.left = true;
      ++own.query;
    });
    asked_ = clock::now();
    witness_->await(milliseconds{950},
                    [](const rulings& told, const stance&) { return told.farewell; });
  }

  bool peers_busy() override {
    // The first answer comes with the farewell, so a job that ends together asks nothing.
    if (!venue_ || !witness_->told().view.peers_busy) return false;
    if (elapsed_since(asked_) < milliseconds{1000}) return true;
    asked_ = clock::now();
    return look_ahead().peers_busy;
  }

  std::shared_ptr<peer_channel> child(std::uint64_t tag, int rank, int size,
                                      std::optional<call_check> check) override {
    return descendant(tag, rank, size, check);
  }

  /// `child`, with its type.
  std::shared_ptr<refereed_channel> descendant(std::uint64_t tag, int rank, int size,
                                               std::optional<call_check> check) const {
    return std::make_shared<refereed_channel>(venue_, child_id(id_, tag), rank, size, check);
  }

  /// \name For recovery
  ///@{
  [[nodiscard]] bool is_team() const noexcept { return venue_ && venue_->is_team(); }

  /// Null if the rank is alone.
  [[nodiscard]] witness* own() const noexcept { return witness_.get(); }

  /// Changes what this rank says, `change(stance&)`, and has it sent.
  template <class Change>
  void say(Change change) {
    witness_->amend(change);
    venue_->rouse();
  }

  /// Keeps `earlier` in being, so that it can tell latecomers that the job has gone on.
  void succeed(std::shared_ptr<peer_channel> earlier) noexcept { earlier_ = std::move(earlier); }
  ///@}

 private:
  using rulings = witness::rulings;

  outlook look_ahead() {
    if (!venue_) return {};
    std::uint64_t query = 0;
    say([&](stance& own) { query = ++own.query; });
    witness_->await(milliseconds{900}, [&](const rulings& told, const stance&) {
      return told.view.query >= query || told.verdict;
    });
    const outlook view = witness_->told().view;
    return view.query >= query ? view : outlook{};
  }

  std::shared_ptr<venue> venue_;
  std::uint64_t id_;
  std::shared_ptr<witness> witness_;
  std::shared_ptr<peer_channel> earlier_;
  std::atomic<clock::time_point> asked_{clock::time_point{}};  // Whether peers are busy.
  // Made beforehand, because a destructor must not allocate.
  std::shared_ptr<const fault> abandoned_ = std::make_shared<const fault>(
      fault{fault_kind::aborted, "it gave up the communicator without closing it"});
};

}  // namespace detail
NCCLPP_END_NAMESPACE
