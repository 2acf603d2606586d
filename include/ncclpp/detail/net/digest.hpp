#pragma once

/// \file
/// SHA-256 (FIPS 180-4), HMAC (RFC 2104) and random bytes, so that no crypto library is needed.

#include <ncclpp/detail/net/wire.hpp>

#include <sys/random.h>

#include <cerrno>
#include <system_error>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A hash, key, nonce or proof.
using digest = std::array<char, 32>;

inline void sha256_compress(std::array<std::uint32_t, 8>& state, const char* block) noexcept {
  static constexpr std::array<std::uint32_t, 64> round_constants{
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
      0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
      0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
      0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
      0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
      0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
      0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
      0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
      0xc67178f2};
  const auto rotate = [](std::uint32_t x, int bits) { return x >> bits | x << (32 - bits); };

  std::array<std::uint32_t, 64> w{};
  for (std::size_t i = 0; i < 64; ++i) {
    w[i / 4] = w[i / 4] << 8 | static_cast<unsigned char>(block[i]);
  }
  for (std::size_t i = 16; i < 64; ++i) {
    const std::uint32_t x = w[i - 15];
    const std::uint32_t y = w[i - 2];
    w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
           (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
  }

  std::array<std::uint32_t, 8> mixed = state;
  for (std::size_t i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const std::uint32_t t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                             ((e & f) ^ (~e & g)) + round_constants[i] + w[i];
    const std::uint32_t t2 =
        (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {t1 + t2, a, b, c, d + t1, e, f, g};
  }
  for (std::size_t i = 0; i < 8; ++i) state[i] += mixed[i];
}

NCCLPP_COLD inline digest sha256(std::string_view message) {
  std::string padded{message};
  padded += '\x80';
  padded.append((120 - padded.size() % 64) % 64, '\0');
  const std::uint64_t bits = std::uint64_t{message.size()} * 8;
  for (int shift = 56; shift >= 0; shift -= 8) padded += static_cast<char>(bits >> shift);

  std::array<std::uint32_t, 8> state{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                     0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  for (std::size_t at = 0; at < padded.size(); at += 64) sha256_compress(state, &padded[at]);

  digest result{};
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] = static_cast<char>(state[i / 4] >> (24 - 8 * (i % 4)));
  }
  return result;
}

/// HMAC-SHA-256. It also derives one key from another: `hmac(key, "purpose")`.
NCCLPP_COLD inline digest hmac(const digest& key, std::string_view message) {
  const auto keyed_hash = [&](char pad, std::string_view text) {
    std::string block(64, pad);
    for (std::size_t i = 0; i < key.size(); ++i) block[i] = static_cast<char>(key[i] ^ pad);
    return sha256(block.append(text));
  };
  return keyed_hash('\x5c', as_bytes(keyed_hash('\x36', message)));
}

/// Compares in a time that does not depend on where the two differ.
inline bool same_digest(const digest& a, const digest& b) noexcept {
  int difference = 0;
  for (std::size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

/// Throws `std::system_error` if the kernel has no randomness to give.
NCCLPP_COLD inline digest random_digest() {
  digest result{};
  while (::getrandom(result.data(), result.size(), 0) < 0) {
    if (errno != EINTR) throw std::system_error{errno, std::generic_category(), "getrandom"};
  }
  return result;
}

NCCLPP_COLD inline std::string to_hex(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text += digits[static_cast<unsigned char>(byte) / 16U];
    text += digits[static_cast<unsigned char>(byte) % 16U];
  }
  return text;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
