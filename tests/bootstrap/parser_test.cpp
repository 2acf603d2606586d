#include "parsers.hpp"

#include <catch2/catch_test_macros.hpp>
#include <random>

TEST_CASE("parsers survive every truncation and many mutations of valid input") {
  std::mt19937 random{7};
  for (const std::string& sample : parsers::samples()) {
    CAPTURE(sample.front());
    CHECK(parsers::feed(sample));
    int refused = 0;
    for (std::size_t size = 1; size < sample.size(); ++size) {
      refused += parsers::feed(sample.substr(0, size)) ? 0 : 1;
    }
    for (int round = 0; round < 1000; ++round) {
      std::string mutant = sample;
      for (auto edits = 1 + random() % 3; edits > 0; --edits) {
        mutant[1 + random() % (mutant.size() - 1)] = static_cast<char>(random());
      }
      refused += parsers::feed(mutant) ? 0 : 1;
    }
    CHECK(refused > 0);
  }
}
