// Invitations as people pass them on, and an Api that knows nothing of growing.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <ncclpp/api.hpp>
#include <ncclpp/detail/bootstrap/grow_protocol.hpp>
#include <ncclpp/detail/bootstrap/invitation.hpp>

namespace {

namespace nc = ncclpp;
using nc::detail::endpoint;
using nc::detail::invitation;

const invitation sample{nc::detail::sha256("token"),
                        {endpoint::local(nc::detail::sha256("socket")),
                         *endpoint::numeric("127.0.0.1", 4711), *endpoint::numeric("::1", 4711)}};
const std::string line = sample.encode();

template <class Error>
void check_refused(const std::string& text, const std::string& cause) {
  CHECK_THROWS_MATCHES(invitation::decode(text, {"join"}), Error,
                       Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(cause)));
}

// As one that was written out member by member for release 0.1.
struct api_without_grow : nc::detail::linked_cuda {
#define MEMBER(name, ...) static constexpr ncclResult_t (*name)(__VA_ARGS__) = nc::linked_api::name;
  NCCLPP_NCCL_FUNCTIONS(MEMBER)
  NCCLPP_NEWER_NCCL_FUNCTIONS(MEMBER)
#undef MEMBER
  static constexpr auto ncclGetErrorString = nc::linked_api::ncclGetErrorString;
  static constexpr auto ncclGetLastError = nc::linked_api::ncclGetLastError;
  static constexpr auto load_error = nc::linked_api::load_error;
};
static_assert(nc::detail::api_of<api_without_grow>.ncclCommGrow == nullptr);

}  // namespace

TEST_CASE("invitation: is one word, and survives being saved") {
  CHECK(line.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos);
  for (const std::string& saved :
       {line, line + '\n', line + "\r\n", "\xef\xbb\xbf" + line + "\r\n\r\n", "\t " + line + "  ",
        '"' + line + "\"\n", "\xef\xbb\xbf ' " + line + " '",
        "\xe2\x80\x9c" + line + "\xe2\x80\x9d", line + "\xc2\xa0", line + std::string(9, '\0'),
        line.substr(0, 80) + "\r\n" + line.substr(80)}) {
    CAPTURE(saved);
    const invitation read = invitation::decode(saved, {});
    CHECK(read.token == sample.token);
    CHECK((read.addresses == sample.addresses));
  }
}

TEST_CASE("invitation: other text is refused with its cause") {
  check_refused<nc::usage_error>("", "empty");
  check_refused<nc::usage_error>("\"\"\n", "empty");
  check_refused<nc::usage_error>("node7:29500", "not an invitation");
  check_refused<nc::usage_error>(line + '\n' + line, "more than one");
  check_refused<nc::usage_error>(line + std::string(1 << 20, ' '), "too long");
  check_refused<nc::usage_error>(std::string{"\xff\xfe"
                                             "n\0c\0",
                                             6},
                                 "UTF-16");
  check_refused<nc::rendezvous_error>(line + ';', "not a hexadecimal digit");
  check_refused<nc::rendezvous_error>(invitation{sample.token, {}}.encode(), "a bad address");
}

TEST_CASE("invitation: every cut and every changed digit is noticed") {
  for (std::size_t i = invitation::prefix.size(); i < line.size(); ++i) {
    CAPTURE(i);
    check_refused<nc::rendezvous_error>(line.substr(0, i), "cut short");
    std::string changed = line;
    changed[i] = changed[i] == '0' ? '1' : '0';
    check_refused<nc::rendezvous_error>(changed, "changed");
  }
}

TEST_CASE("invitation: another version of the protocol is named") {
  const std::string bytes = nc::detail::writer{}.u32(9999).take();
  const std::string sum{nc::detail::sha256(bytes).data(), 4};
  check_refused<nc::rendezvous_error>(
      std::string{invitation::prefix} + nc::detail::to_hex(bytes + sum), "version 9999");
}

TEST_CASE("grow: a malformed offer or report is not taken") {
  using nc::detail::grow_offer;
  using nc::detail::joiner_report;
  const std::string offer = grow_offer{3, 4, 3}.encode();
  CHECK(grow_offer::decode(offer).value().rank == 3);
  CHECK_FALSE(grow_offer::decode(offer.substr(1)));
  CHECK_FALSE(grow_offer::decode(grow_offer{2, 4, 3}.encode()));
  CHECK_FALSE(grow_offer::decode(grow_offer{4, 4, 3}.encode()));
  CHECK(joiner_report::decode(joiner_report{1, 2, 2}.encode()).value().init_ms == 2);
  CHECK_FALSE(joiner_report::decode(joiner_report{1, 2, 3}.encode()));
}
