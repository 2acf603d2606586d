// libFuzzer's entry points. See fuzz.sh.

#include "parsers.hpp"

#include <cstdlib>
#include <fstream>

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  if (const char* const corpus = std::getenv("NCCLPP_FUZZ_CORPUS")) {
    int count = 0;
    for (const std::string& sample : parsers::samples()) {
      std::ofstream{corpus + ("/sample" + std::to_string(count++)), std::ios::binary} << sample;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  parsers::feed({reinterpret_cast<const char*>(data), size});
  return 0;
}
