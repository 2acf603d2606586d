// The parser's events go straight into the records, because a tree of JSON values would take ten
// times the size of the file.

#include "parse.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <variant>

#include "limits.hpp"

namespace doctor::dumps {
namespace {

/// What an object or array holds.
enum class section : std::uint8_t {
  top,
  communicators,
  history,
  members,
  suspects,
  calls,
  call,
  events,
  event,
  unknown,
};

/// A value that no field can have, such as a fraction or a negative number.
struct other_value {};
using scalar = std::variant<std::nullptr_t, std::uint64_t, const std::string*, other_value>;

/// Times and durations stay far enough below the limit of their type to be added up.
constexpr std::int64_t longest_time = std::int64_t{1} << 53;

void classify(call& made) {
  for (int kind = 0; kind <= UINT8_MAX; ++kind) {
    const auto known = static_cast<ncclpp::call_kind>(kind);
    const auto traits = ncclpp::detail::traits_of(known);
    if (traits.name == nullptr || *made.operation != traits.name) continue;
    made.scope = traits.scope;
    made.uneven = traits.data == ncclpp::detail::call_data::uneven;
    made.one_sided = ncclpp::detail::is_one_sided(known);
    made.outgoing = ncclpp::detail::is_outgoing(known);
    return;
  }
}

class document_builder final : public nlohmann::json_sax<nlohmann::ordered_json> {
 public:
  explicit document_builder(word_pool& words) : words_(words) {}

  bool null() override { return take(nullptr); }
  bool boolean(bool) override { return take(other_value{}); }
  bool binary(binary_t&) override { return take(other_value{}); }
  bool string(string_t& value) override { return take(&value); }
  bool number_unsigned(number_unsigned_t value) override { return take(std::uint64_t{value}); }
  bool number_integer(number_integer_t) override { return take(other_value{}); }
  // Some tools write every number back as a float.
  bool number_float(number_float_t value, const string_t&) override {
    const bool whole = value >= 0 && value < 0x1p64 && std::floor(value) == value;
    return whole ? take(static_cast<std::uint64_t>(value)) : take(other_value{});
  }

  bool key(string_t& name) override {
    key_ = name;
    return true;
  }

  bool start_object(std::size_t) override {
    const section inner = object_section();
    if (inner == section::history && open_.back() == section::communicators) {
      current_ = &listed_.emplace_back();
    }
    if (inner == section::call) call_ = {};
    return enter(inner);
  }

  bool end_object() override {
    const section ended = leave();
    if (ended == section::history) current_ = &top_;
    if (ended == section::call) add_call();
    return true;
  }

  bool start_array(std::size_t) override { return enter(array_section()); }

  bool end_array() override {
    leave();
    return true;
  }

  bool parse_error(std::size_t position, const std::string&,
                   const nlohmann::ordered_json::exception&) override {
    error_position_ = position;
    return false;
  }

  [[nodiscard]] std::size_t error_position() const { return error_position_; }

  /// The format may be the last key, so only now is it known whether a problem is worth naming.
  std::optional<document> finish() {
    if (format_ == joined_trace_format) return std::nullopt;
    const bool is_dump = format_ == "ncclpp-dump";
    if (!is_dump && format_ != "ncclpp-history") {
      throw unreadable{"its \"format\" is neither ncclpp-dump nor ncclpp-history"};
    }
    if (!problem_.empty()) throw unreadable{problem_};
    if (version_ < 1) throw unreadable{"it has no \"version\""};
    if (!has_list_)
      throw unreadable{is_dump ? "it has no \"communicators\"" : "it has no \"calls\""};
    document read;
    if (is_dump) {
      if (top_.world_rank < 0) throw unreadable{"it has no \"world_rank\""};
      read.first_failure = static_cast<const account&>(top_);
      read.histories = std::move(listed_);
    } else {
      read.histories.push_back(std::move(top_));
    }
    for (const history& each : read.histories) check(each);
    return read;
  }

 private:
  static void check(const history& read) {
    if (read.rank < 0 || read.rank >= read.size) {
      throw unreadable{"its \"rank\" is missing, or not below its \"size\""};
    }
    if (!read.members.empty() && read.members.size() != static_cast<std::size_t>(read.size)) {
      throw unreadable{"its \"members\" are not as many as its \"size\""};
    }
    if (!read.id.empty() && (read.world.empty() || read.world_rank < 0)) {
      throw unreadable{"it has an \"id\", but no \"world\" or \"world_rank\""};
    }
  }

  section object_section() {
    if (open_.empty()) return section::top;
    const section outer = open_.back();
    if (outer == section::top && key_ == "otherData") return section::history;
    if (outer == section::communicators) return section::history;
    if (outer == section::calls || (outer == section::event && key_ == "args"))
      return section::call;
    if (outer == section::events) return section::event;
    return unknown_section();
  }

  section array_section() {
    if (open_.empty()) return section::unknown;
    const section outer = open_.back();
    if (outer != section::top && outer != section::history) return unknown_section();
    if (key_ == "members") return section::members;
    if (key_ == "world_suspects") return section::suspects;
    const section list = key_ == "calls"           ? section::calls
                         : outer != section::top   ? section::unknown
                         : key_ == "traceEvents"   ? section::events
                         : key_ == "communicators" ? section::communicators
                                                   : section::unknown;
    has_list_ = has_list_ || list != section::unknown;
    return list != section::unknown ? list : unknown_section();
  }

  /// That is a problem if it stands where a known field or a rank belongs.
  section unknown_section() {
    take(other_value{});
    return section::unknown;
  }

  bool enter(section inner) {
    if (open_.size() == limits::depth) {
      throw unreadable{fmt::format("it is nested deeper than {} levels", limits::depth)};
    }
    open_.push_back(inner);
    return true;
  }

  section leave() {
    const section ended = open_.back();
    open_.pop_back();
    return ended;
  }

  void add_call() {
    if (call_.operation != nullptr && call_.state != nullptr) {
      if (call_.number != 0) classify(call_);
      current_->calls.push_back(call_);
    } else if (open_.back() == section::calls) {  // A trace has other events too.
      note_problem("a call has no \"operation\" or no \"state\"");
    }
  }

  bool take(const scalar& value) {
    value_ = value;
    switch (open_.empty() ? section::unknown : open_.back()) {
      case section::top:
      case section::history: take_history_field(); break;
      case section::call: take_call_field(); break;
      case section::members: take_rank(current_->members); break;
      case section::suspects: take_rank(current_->world_suspects); break;
      case section::calls: note_problem("a call is not an object"); break;
      case section::communicators: note_problem("a communicator is not an object"); break;
      default: break;
    }
    return true;
  }

  void take_history_field() {
    history& to = *current_;
    const std::string_view key = key_;
    if (key == "format" && current_ == &top_) read_text(format_);
    if (key == "version" && current_ == &top_) read_number(version_, INT_MAX);
    if (key == "rank") read_number(to.rank, limits::ranks - 1);
    if (key == "size") read_number(to.size, limits::ranks);
    if (key == "device") read_number(to.device, INT_MAX);
    if (key == "failure") read_text(to.failure);
    if (key == "name") read_text(to.name);
    if (key == "id") read_text(to.id);
    if (key == "world") read_text(to.world);
    if (key == "world_rank") read_number(to.world_rank, limits::ranks - 1);
    if (key == "host") read_text(to.host);
    if (key == "pid") read_number(to.pid, INT_MAX);
    if (key == "waited_us" && !is_null()) read_number(to.waited_us.emplace(), longest_time);
  }

  void take_call_field() {
    const std::string_view key = key_;
    if (key == "number") return read_number(call_.number, std::uint64_t{INT64_MAX});
    if (key == "operation") return read_word(call_.operation);
    if (key == "count") return read_number(call_.count, std::uint64_t{UINT64_MAX});
    if (key == "type") return read_word(call_.type);
    if (key == "reduction") return read_word(call_.reduction);
    if (key == "peer") return read_number(call_.peer, INT_MAX);
    if (key == "file") return read_word(call_.file);
    if (key == "line") return read_number(call_.line, INT_MAX);
    if (key == "time_us") return read_number(call_.time_us, longest_time);
    if (key == "state") return read_word(call_.state);
    if (key == "gpu_time_ns") return read_number(call_.gpu_ns, longest_time);
  }

  void take_rank(rank_list& ranks) {
    if (ranks.size() == std::size_t{limits::ranks}) {
      return note_problem(fmt::format("it lists more than {} ranks", limits::ranks));
    }
    read_number(ranks.emplace_back(-1), limits::ranks - 1);
    if (is_null()) note_problem("a list of ranks holds a null");
  }

  // These leave a field as it is if the value is null.

  template <class Integer>
  void read_number(Integer& field, Integer most) {
    const auto* const number = std::get_if<std::uint64_t>(&value_);
    if (number != nullptr && *number <= static_cast<std::uint64_t>(most)) {
      field = static_cast<Integer>(*number);
    } else if (!is_null()) {
      note_problem(fmt::format("\"{}\" is not a whole number from 0 to {}", key_, most));
    }
  }

  const std::string* text_value() {
    if (const auto* const text = std::get_if<const std::string*>(&value_)) return *text;
    if (!is_null()) note_problem(fmt::format("\"{}\" is not a string", key_));
    return nullptr;
  }

  void read_text(std::string& field) {
    if (const std::string* const text = text_value()) field = *text;
  }

  void read_word(word& field) {
    if (const std::string* const text = text_value()) field = words_.add(*text);
  }

  [[nodiscard]] bool is_null() const { return std::holds_alternative<std::nullptr_t>(value_); }

  void note_problem(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
  }

  word_pool& words_;
  std::vector<section> open_;
  std::string key_;
  scalar value_;
  std::string problem_;
  std::size_t error_position_ = 0;

  std::string format_;
  int version_ = 0;
  bool has_list_ = false;
  history top_;                  // A history, or the first failure of a dump.
  std::vector<history> listed_;  // The communicators of a dump.
  history* current_ = &top_;
  call call_;
};

}  // namespace

std::optional<document> parse_document(std::FILE* input, word_pool& words) {
  document_builder builder{words};
  if (nlohmann::ordered_json::sax_parse(input, &builder)) return builder.finish();
  if (std::ferror(input) != 0) throw unreadable{"reading it failed"};
  if (std::feof(input) != 0) throw unreadable{"it is cut short"};
  throw unreadable{
      fmt::format("it is not JSON in UTF-8 or UTF-16, from byte {} on", builder.error_position())};
}

}  // namespace doctor::dumps
