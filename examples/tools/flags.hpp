// The command lines of the tools and workloads, parsed by CLI11. Only flags.cpp includes that
// library, because it is slow to compile.
#pragma once

#include <climits>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace CLI {
class App;
}  // namespace CLI

namespace tools {

/// A mistake on the command line.
struct bad_usage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A reader throws this with what it would have accepted, such as "a number above 0".
struct expected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A value that its reader refused.
struct bad_value : bad_usage {
  bad_value(std::string flag_given, std::string value_given, std::string what_fits);

  std::string flag;
  std::string value;
  std::string wanted;
};

/// A decimal number. CLI11's own conversion would read 010 as 8. Throws `expected`.
int whole_number(const std::string& text, int least, int most = INT_MAX);

/// `names` is a list such as "-b,--minbytes". A name without a dash is a positional argument.
/// A flag may be repeated, and its reader then sees each value in turn.
class flags {
 public:
  using reader = std::function<void(const std::string&)>;

  flags();
  ~flags();

  void add(const std::string& names, const reader& read);
  /// The reader gets an empty string if the value is left out.
  void add_with_optional_value(const std::string& names, const reader& read);
  void add_with_two_values(const std::string& names, const reader& first, const reader& second);
  void add_switch(const std::string& names, bool& given);
  /// A switch that ends the parse, so that what follows it is ignored.
  void add_final_switch(const std::string& names, bool& given);

  /// Returns the words that nothing took, unknown flags included, in order. Throws bad_usage.
  [[nodiscard]] std::vector<std::string> parse(const std::vector<std::string>& words);

  [[nodiscard]] bool has(const std::string& name) const;

 private:
  std::unique_ptr<CLI::App> app_;
  std::vector<std::string> words_;
};

}  // namespace tools
