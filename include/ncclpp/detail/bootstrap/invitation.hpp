#pragma once

/// \file
/// An *invitation* is what a process needs to find one rank of a running job, its *issuer*, and to
/// authenticate. People pass it around as a line of text.

#include <ncclpp/detail/bootstrap/job_ticket.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct invitation {
  static constexpr std::string_view prefix = "ncclpp-invitation-";
  /// The longest text that is read, with whatever surrounds the invitation.
  static constexpr std::size_t max_text_bytes = 4096;

  digest token{};
  /// The issuer's Unix socket, and then any TCP addresses. None is derived from the token, so that
  /// a wrong token is refused by the issuer and does not look like a job that has ended.
  std::vector<endpoint> addresses;

  [[nodiscard]] NCCLPP_COLD digest key() const {
    return hmac(sha256(setting("NCCLPP_SECRET")), as_bytes(token));
  }

  /// The prefix, and then hexadecimal digits that end in a checksum.
  [[nodiscard]] NCCLPP_COLD std::string encode() const {
    writer out;
    out.u32(protocol_version).raw(as_bytes(token));
    for (const endpoint& address : addresses) address.write(out);
    const std::string bytes = out.take();
    return text(prefix, to_hex(bytes), to_hex(checksum_of(bytes)));
  }

  /// Throws usage_error if `raw` is no invitation, and rendezvous_error if it is a damaged one or
  /// another release's. No message repeats the text, which may hold the token.
  NCCLPP_COLD static invitation decode(std::string_view raw, const error_context& context) {
    const std::string bytes = bytes_of(digits_of(raw, context), context);
    reader in{bytes};
    if (const std::uint32_t version = in.u32(); version != protocol_version) {
      refuse<rendezvous_error>(context, "the invitation is for version ", version,
                               " of ncclpp's protocol, and this process speaks version ",
                               protocol_version);
    }
    invitation result;
    in.raw(result.token);
    do {
      result.addresses.push_back(endpoint::read(in));
      in.require(result.addresses.size() == 1 ? result.addresses[0].family == endpoint::kind::local
                                              : result.addresses.back().is_tcp());
    } while (in.ok() && !in.complete());
    if (!in.ok()) refuse<rendezvous_error>(context, "the invitation is damaged: a bad address");
    return result;
  }

 private:
  static constexpr std::size_t checksum_bytes = 4;

  static std::string checksum_of(std::string_view bytes) {
    return {sha256(bytes).data(), checksum_bytes};
  }

  // Takes off what editors, shells and fixed-size buffers put around a line.
  NCCLPP_COLD static std::string_view unwrapped(std::string_view raw) noexcept {
    using namespace std::string_view_literals;
    constexpr std::array wrappers{"\""sv,
                                  "'"sv,
                                  "`"sv,
                                  "\0"sv,
                                  "\xef\xbb\xbf"sv,  // A byte order mark.
                                  "\xc2\xa0"sv,      // A no-break space.
                                  "\xe2\x80\x98"sv,  // Curved quotes.
                                  "\xe2\x80\x99"sv,
                                  "\xe2\x80\x9c"sv,
                                  "\xe2\x80\x9d"sv};
    for (std::size_t before = 0; std::exchange(before, raw.size()) != raw.size();) {
      raw = trimmed(raw);
      for (const std::string_view each : wrappers) {
        if (raw.substr(0, each.size()) == each) raw.remove_prefix(each.size());
        if (raw.size() >= each.size() && raw.substr(raw.size() - each.size()) == each) {
          raw.remove_suffix(each.size());
        }
      }
    }
    return raw;
  }

  NCCLPP_COLD static std::string_view digits_of(std::string_view raw,
                                                const error_context& context) {
    if (raw.size() > max_text_bytes) {
      refuse(context, "the invitation is too long: it has ", raw.size(),
             " bytes, and the limit is ", max_text_bytes);
    }
    const std::string_view line = unwrapped(raw);
    if (line.empty()) refuse(context, "the invitation is empty");
    if (line.substr(0, 2) == "\xff\xfe" || line.substr(0, 2) == "\xfe\xff" ||
        line.substr(0, 2) == std::string_view{"n\0", 2}) {
      refuse(context, "the invitation was saved as UTF-16. Save it as ASCII or UTF-8");
    }
    if (line.substr(0, prefix.size()) != prefix) {
      refuse(context, "this is not an invitation, which starts with \"", prefix,
             "\". Pass the line that invite() returned, and nothing else");
    }
    if (line.find(prefix, 1) != std::string_view::npos) {
      refuse(context, "the text holds more than one invitation. Pass one of them");
    }
    return line.substr(prefix.size());
  }

  // Skips white space, because terminals and mail break long lines.
  NCCLPP_COLD static std::string bytes_of(std::string_view digits, const error_context& context) {
    std::string bytes;
    std::size_t count = 0;
    for (std::size_t i = 0; i < digits.size(); ++i) {
      if (trimmed(digits.substr(i, 1)).empty()) continue;
      unsigned value = 0;
      if (std::from_chars(&digits[i], &digits[i] + 1, value, 16).ec != std::errc{}) {
        refuse<rendezvous_error>(context, "the invitation is damaged: its character ",
                                 prefix.size() + i + 1, " is not a hexadecimal digit");
      }
      if (count++ % 2 == 0) bytes += '\0';
      bytes.back() = static_cast<char>(static_cast<unsigned char>(bytes.back()) * 16U + value);
    }
    const std::size_t length = bytes.size() - (std::min)(bytes.size(), checksum_bytes);
    if (count % 2 != 0 || bytes.substr(length) != checksum_of(bytes.substr(0, length))) {
      refuse<rendezvous_error>(
          context, "the invitation is damaged: it was cut short or changed, by its checksum");
    }
    bytes.resize(length);
    return bytes;
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
