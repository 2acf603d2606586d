#include <string_view>

namespace support {

bool on_simulator() { return std::string_view{NCCLPP_TEST_BACKEND} == "sim"; }

}  // namespace support
