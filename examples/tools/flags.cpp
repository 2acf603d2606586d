#include "flags.hpp"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <utility>

namespace tools {
namespace {

using word_list = std::vector<std::string>;

bool starts_with(const std::string& word, const std::string& start) {
  return word.compare(0, start.size(), start) == 0;
}

/// The long name of an option, unless the user has written only its letter.
std::string name_as_given(const CLI::Option& option, const word_list& words) {
  std::string name = option.get_name();
  const auto uses_it = [&](const std::string& word) { return starts_with(word, name); };
  if (option.get_snames().empty() || std::any_of(words.begin(), words.end(), uses_it)) return name;
  return '-' + option.get_snames().front();
}

/// Calls `take(name, values)` each time that the option is given.
CLI::Option* declare(CLI::App& app, const std::string& names, const word_list& words,
                     std::function<void(const std::string&, const word_list&)> take) {
  const std::string first_name = names.substr(0, names.find(','));
  const auto callback = [&app, &words, first_name,
                         take = std::move(take)](const word_list& values) {
    take(name_as_given(*app.get_option(first_name), words), values);
    return true;
  };
  return app.add_option(names, CLI::callback_t{callback})->trigger_on_parse();
}

void read_value(const flags::reader& read, const std::string& name, const std::string& value) {
  if (value.empty()) throw bad_usage{name + " needs a value"};
  try {
    read(value);
  } catch (const expected& wanted) {
    throw bad_value{name, value, wanted.what()};
  }
}

/// CLI11 would let "--switch=false" pass.
void refuse_value(const std::string& name, const word_list& words) {
  for (const std::string& word : words) {
    if (starts_with(word, name + '=')) throw bad_usage{name + " takes no value"};
  }
}

}  // namespace

bad_value::bad_value(std::string flag_given, std::string value_given, std::string what_fits)
    : bad_usage{flag_given + ' ' + value_given + ": expected " + what_fits},
      flag{std::move(flag_given)},
      value{std::move(value_given)},
      wanted{std::move(what_fits)} {}

int whole_number(const std::string& text, int least, int most) {
  int value = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, problem] = std::from_chars(text.data(), end, value);
  if (problem == std::errc{} && rest == end && value >= least && value <= most) return value;
  if (most == INT_MAX) throw expected{"a whole number, " + std::to_string(least) + " or more"};
  throw expected{"a whole number from " + std::to_string(least) + " to " + std::to_string(most)};
}

flags::flags() : app_(std::make_unique<CLI::App>()) {
  app_->set_help_flag();  // Removes it: each program has a text and an exit status of its own.
  app_->allow_extras();
}

flags::~flags() = default;

void flags::add(const std::string& names, const reader& read) {
  declare(*app_, names, words_, [read](const std::string& name, const word_list& values) {
    read_value(read, name, values.at(0));
  });
}

void flags::add_with_optional_value(const std::string& names, const reader& read) {
  declare(*app_, names, words_, [read](const std::string&, const word_list& values) {
    read(values.empty() ? "" : values.front());
  })->expected(0, 1);
}

void flags::add_with_two_values(const std::string& names, const reader& first,
                                const reader& second) {
  declare(*app_, names, words_, [first, second](const std::string& name, const word_list& values) {
    read_value(first, name, values.at(0));
    read_value(second, name, values.at(1));
  })->type_size(2);
}

void flags::add_switch(const std::string& names, bool& given) {
  declare(*app_, names, words_, [this, &given](const std::string& name, const word_list&) {
    refuse_value(name, words_);
    given = true;
  })->expected(0);
}

void flags::add_final_switch(const std::string& names, bool& given) {
  declare(*app_, names, words_, [this, &given](const std::string& name, const word_list&) {
    refuse_value(name, words_);
    given = true;
    throw CLI::Success{};
  })->expected(0);
}

word_list flags::parse(const word_list& words) {
  for (const std::string& word : words) {
    // "--file=$UNSET" has an empty value. CLI11 would take the next word for it.
    const std::string name = word.substr(0, word.find('='));
    const CLI::Option* const option = app_->get_option_no_throw(name);
    if (starts_with(word, "--") && word == name + '=' && option && option->get_expected_max() > 0) {
      words_.insert(words_.end(), {name, ""});
    } else {
      words_.push_back(word);
    }
  }
  try {
    app_->parse(word_list{words_.rbegin(), words_.rend()});
  } catch (const CLI::Success&) {
    // A final switch.
  } catch (const CLI::ArgumentMismatch&) {
    // An option takes whatever follows it, so only the last can lack a value.
    const auto is_flag = [](const std::string& word) { return starts_with(word, "-"); };
    throw bad_usage{*std::find_if(words_.rbegin(), words_.rend(), is_flag) + " needs a value"};
  } catch (const CLI::ParseError& problem) {
    throw bad_usage{problem.what()};
  }
  return app_->remaining();
}

bool flags::has(const std::string& name) const { return app_->count(name) != 0; }

}  // namespace tools
