#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "../tools/flags.hpp"

/// A rank that kills itself at a step, if there is one.
struct planned_death {
  int rank = -1;
  int step = -1;
};

/// A workload's command line. Each variable holds its default until parse() sets it.
class arguments {
 public:
  explicit arguments(const char* usage) : usage_(std::string{"usage: "} + usage) {}

  void add_number(const char* name, int& value, int least = 1) {
    flags_.add(name, number_into(value, least));
  }

  void add_file(const char* flag, std::string& path) {
    flags_.add(flag, [&path](const std::string& text) { path = text; });
  }

  void add_kill(planned_death& death) {
    flags_.add_with_two_values("--kill", number_into(death.rank, 0), number_into(death.step, 0));
  }

  void parse(int argc, char** argv) try {
    require(flags_.parse({argv + 1, argv + argc}).empty());
  } catch (const tools::bad_usage& mistake) {
    throw std::invalid_argument(usage_ + '\n' + mistake.what());
  }

  void require(bool holds) const {
    if (!holds) throw std::invalid_argument(usage_);
  }

 private:
  static tools::flags::reader number_into(int& value, int least) {
    return [&value, least](const std::string& text) { value = tools::whole_number(text, least); };
  }

  tools::flags flags_;
  std::string usage_;
};

/// The number of elements in a matrix.
inline std::size_t elements(int rows, int columns = 1) {
  return static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns);
}
