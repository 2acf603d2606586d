#pragma once

/// \file
/// How two ends prove to each other that they hold a job's key, without sending it.
///
///     server: "ncclpp\r\n", version, nonce
///     client: "ncclpp\r\n", version, nonce, HMAC(key, "client", both nonces)
///     server: HMAC(key, "server", both nonces), or zeros to refuse
///
/// The server speaks first, so a client that has reached some other service sends it nothing. The
/// client proves first, so a client without the key gets nothing to test guesses against. The first
/// twelve bytes each way have the same layout in every version of the protocol.
///
/// There is one exception, because a paused server cannot speak. To leave frames for one, a client
/// sends an *early proof*, which is HMAC(key, "early", its own nonce). That can be replayed, so a
/// client makes one only with a key that cannot be guessed and that no other listener has.

#include <ncclpp/detail/net/digest.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One end of the handshake, as a state machine that does no I/O.
class handshake {
 public:
  enum class role : std::uint8_t { client, server };
  enum class status : std::uint8_t { pending, accepted, garbage, wrong_version, wrong_key };

  static constexpr std::string_view magic = "ncclpp\r\n";

  handshake(role side, const digest& key, const digest& nonce)
      : side_{side}, key_{key}, nonce_{nonce} {
    if (side == role::server) output_ = hello();
  }

  /// Consumes the handshake's bytes from the front of `bytes` and leaves what follows them.
  NCCLPP_COLD void feed(std::string_view& bytes) {
    while (status_ == status::pending && !bytes.empty()) {
      const std::size_t wanted = step_ == step::version ? magic.size() + 4 : sizeof(digest);
      const std::size_t taken = (std::min)(wanted - field_.size(), bytes.size());
      field_ += bytes.substr(0, taken);
      bytes.remove_prefix(taken);
      if (field_.size() == wanted) on_field(std::exchange(field_, {}));
    }
  }

  /// Makes a client finish its part now, with an early proof unless it has sent the usual one.
  NCCLPP_COLD void prove_early() {
    if (step_ == step::proof || std::exchange(proved_early_, true)) return;
    if (step_ == step::version) output_ += hello();
    output_ += as_bytes(early_proof(nonce_));
  }

  /// What this end has to send next. There may be something even after it has refused the peer.
  std::string take_output() noexcept { return std::exchange(output_, {}); }

  status state() const noexcept { return status_; }
  std::uint32_t peer_version() const noexcept { return peer_version_; }

 private:
  enum class step : std::uint8_t { version, nonce, proof };

  void on_field(const std::string& field) {
    reader in{field};
    if (step_ == step::version) return on_version(in);
    if (step_ == step::proof) return on_proof(in);
    in.raw(peer_nonce_);
    if (side_ == role::client && !proved_early_) output_ += as_bytes(proof_of(role::client));
    step_ = step::proof;
  }

  void on_version(reader& in) {
    if (in.raw(magic.size()) != magic) {
      status_ = status::garbage;
      return;
    }
    if (side_ == role::client && !proved_early_) output_ += hello();
    peer_version_ = in.u32();
    if (peer_version_ != protocol_version) status_ = status::wrong_version;
    step_ = step::nonce;
  }

  void on_proof(reader& in) {
    digest proof{};
    in.raw(proof);
    const bool valid = side_ == role::client ? same_digest(proof, proof_of(role::server))
                                             : same_digest(proof, proof_of(role::client)) ||
                                                   same_digest(proof, early_proof(peer_nonce_));
    if (side_ == role::server) output_ += as_bytes(valid ? proof_of(role::server) : digest{});
    status_ = valid ? status::accepted : status::wrong_key;
  }

  NCCLPP_COLD std::string hello() const {
    return writer{}.raw(magic).u32(protocol_version).raw(as_bytes(nonce_)).take();
  }

  NCCLPP_COLD digest proof_of(role prover) const {
    const bool mine = prover == side_;
    writer message;
    message.raw(prover == role::client ? "client" : "server");
    message.raw(as_bytes(mine ? nonce_ : peer_nonce_)).raw(as_bytes(mine ? peer_nonce_ : nonce_));
    return hmac(key_, message.take());
  }

  NCCLPP_COLD digest early_proof(const digest& client_nonce) const {
    return hmac(key_, writer{}.raw("early").raw(as_bytes(client_nonce)).take());
  }

  role side_;
  bool proved_early_ = false;
  step step_ = step::version;
  status status_ = status::pending;
  std::uint32_t peer_version_ = 0;
  digest key_;
  digest nonce_;
  digest peer_nonce_{};
  std::string field_;
  std::string output_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
