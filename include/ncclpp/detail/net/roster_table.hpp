#pragma once

/// \file
/// The hosts, processes, GPUs and addresses of all the ranks of a job, in few bytes for each.

#include <ncclpp/detail/diagnosis/messages.hpp>
#include <ncclpp/detail/net/endpoint.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The longest host name or bus id. It keeps the roster of the largest job within one frame.
inline constexpr std::size_t max_name_bytes = 64;

/// One rank, as the other ranks know it.
struct roster_entry {
  std::string host;
  int pid = 0;
  std::string gpu;   ///< The PCI bus id.
  endpoint address;  ///< The address of its `job_roster::own_listener`.

  void write(writer& out) const { address.write(out.text(host).i32(pid).text(gpu)); }

  NCCLPP_COLD static roster_entry read(reader& in) {
    return {in.text(max_name_bytes), in.i32(), in.text(max_name_bytes), endpoint::read(in)};
  }
};

/// An immutable list of `roster_entry`, by rank, which copies share. It is kept in the bytes in
/// which it is sent: a dictionary each of host names, bus ids and addresses without their port, and
/// then 12 bytes for each rank, which are its three places in those, its port and its process id.
class roster_table {
 public:
  roster_table() : roster_table{std::vector<roster_entry>{}} {}

  /// There may be `max_ranks` entries at most.
  NCCLPP_COLD explicit roster_table(const std::vector<roster_entry>& entries) {
    dictionary_builder dictionaries[3];
    writer rows;
    for (const roster_entry& each : entries) {
      const char family = static_cast<char>(each.address.family);
      std::string address = text(family, as_bytes(each.address.bytes));
      address.erase(address.find_last_not_of('\0') + 1);
      rows.u16(dictionaries[hosts].place_of(each.host.substr(0, max_name_bytes)));
      rows.u16(dictionaries[gpus].place_of(each.gpu.substr(0, max_name_bytes)));
      rows.u16(dictionaries[addresses].place_of(address)).u16(each.address.port).i32(each.pid);
    }
    writer out;
    for (const dictionary_builder& each : dictionaries) each.write(out);
    const std::string bytes = out.count(entries.size()).raw(rows.take()).take();
    reader in{bytes};
    load(in);
  }

  /// Takes the rest of the message. The result is empty unless `in.ok()`.
  NCCLPP_COLD static roster_table read(reader& in) {
    roster_table result;
    result.load(in);
    return in.ok() ? result : roster_table{};
  }

  void write(writer& out) const { out.raw(*bytes_); }

  [[nodiscard]] int size() const noexcept { return size_; }

  /// `rank` must be below `size()`.
  NCCLPP_COLD roster_entry operator[](int rank) const {
    reader row = reader_at(rows_ + row_bytes * static_cast<std::size_t>(rank));
    roster_entry entry;
    entry.host = word(hosts, row.u16());
    entry.gpu = word(gpus, row.u16());
    const std::string_view address = word(addresses, row.u16());
    if (!address.empty()) {
      entry.address.family = static_cast<endpoint::kind>(address[0]);
      address.copy(entry.address.bytes.data(), entry.address.bytes.size(), 1);
    }
    entry.address.port = row.u16();
    entry.pid = row.i32();
    return entry;
  }

 private:
  enum column : std::uint8_t { hosts, gpus, addresses };
  static constexpr std::size_t row_bytes = 12;

  // A dictionary is a count, the offset at which each word ends, and the words.
  class dictionary_builder {
   public:
    NCCLPP_COLD std::uint16_t place_of(const std::string& word) {
      for (std::uint64_t key = hash_of(word);; ++key) {
        const auto [found, is_new] = places_.emplace(key, words_.size());
        if (is_new) words_.push_back(word);
        if (words_[found->second] == word) return static_cast<std::uint16_t>(found->second);
      }
    }

    NCCLPP_COLD void write(writer& out) const {
      out.count(words_.size());
      std::size_t end = 0;
      for (const std::string& word : words_) out.count(end += word.size());
      for (const std::string& word : words_) out.raw(word);
    }

   private:
    std::vector<std::string> words_;
    index_map places_;  // From the hash of a word, or the next number that is free.
  };

  struct dictionary {
    std::size_t count = 0;
    std::size_t ends = 0;  // Where in `bytes_` the offsets begin. The words follow them.
  };

  // Checks every offset and place, so that nothing else has to.
  NCCLPP_COLD void load(reader& in) {
    bytes_.reset(new const std::string{in.rest()});
    const auto offset = [&] { return bytes_->size() - in.rest().size(); };
    for (dictionary& each : dictionaries_) {
      each.count = in.count(4);
      each.ends = offset();
      std::size_t end = 0;
      for (std::size_t i = 0; i < each.count; ++i) {
        const std::size_t begin = std::exchange(end, in.u32());
        in.require(end >= begin && end - begin <= max_name_bytes);
      }
      in.raw(end);
    }
    const std::size_t rows = in.count(row_bytes);
    rows_ = offset();
    size_ = in.require(rows <= max_ranks) ? static_cast<int>(rows) : 0;
    for (int rank = 0; rank < size_; ++rank) {
      for (const dictionary& each : dictionaries_) in.require(in.u16() < each.count);
      in.raw(6);
    }
    for (std::size_t i = 0; in.ok() && i < dictionaries_[addresses].count; ++i) {
      const std::string_view address = word(addresses, i);
      const auto family = static_cast<endpoint::kind>(reader{address}.u8());
      in.require(family <= endpoint::kind::ipv6 && address.size() <= 1 + sizeof endpoint{}.bytes);
    }
  }

  reader reader_at(std::size_t offset) const {
    return reader{std::string_view{*bytes_}.substr(offset)};
  }

  NCCLPP_COLD std::string_view word(column which, std::size_t place) const {
    const dictionary& in = dictionaries_[which];
    const std::size_t begin = place == 0 ? 0 : reader_at(in.ends + 4 * (place - 1)).u32();
    const std::size_t end = reader_at(in.ends + 4 * place).u32();
    return reader_at(in.ends + 4 * in.count + begin).raw(end - begin);
  }

  std::shared_ptr<const std::string> bytes_;
  dictionary dictionaries_[3];
  std::size_t rows_ = 0;  // Where in `bytes_` they begin.
  int size_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
