#include "script.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace cases {
namespace {

constexpr unsigned char filler = 0xA5;

void store(std::vector<unsigned char>& bytes, std::size_t at, const words& values,
           std::size_t element_size) {
  for (const std::uint64_t& value : values) {
    std::memcpy(&bytes[at], &value, element_size);
    at += element_size;
  }
}

}  // namespace

std::size_t script::reserve(std::size_t count, std::size_t element_size) {
  const std::size_t start = (before_.size() / 16 + 1) * 16 + steps_.size() % 3 * element_size;
  before_.resize(start + (count + 2) * element_size, filler);
  after_.resize(before_.size(), filler);
  return start;
}

void script::add(std::string name, const buffers& data, call body) {
  const std::size_t each = size_of(data.type);
  const std::size_t in_count = data.input.size();
  const std::size_t out_count = data.output.size();
  std::size_t in = reserve(std::max(in_count, out_count), each);
  std::size_t out = in;
  if (!data.in_place_at) {
    out = reserve(out_count, each);
  } else {
    (in_count < out_count ? in : out) += *data.in_place_at * each;
  }
  store(before_, in, data.input, each);
  store(after_, in, data.input, each);
  if (data.written) store(after_, out, data.output, each);
  name += fmt::format(" of {}, {} in and {} out{}", name_of(data.type), in_count, out_count,
                      data.in_place_at ? ", in place" : "");
  steps_.push_back(
      {std::move(name), data.type, in, in_count, out, out_count, before_.size(), std::move(body)});
}

void script::upload(nc::device on) { arena_ = nc::device_buffer<unsigned char>(on, before_); }

void script::enqueue(std::size_t index) {
  const step& s = steps_[index];
  s.body({arena_.data() + s.in, s.in_count, s.type}, {arena_.data() + s.out, s.out_count, s.type});
}

std::vector<std::string> script::verify(nc::stream_ref stream) const {
  const std::vector<unsigned char> found = arena_.to_host(stream);
  std::vector<std::string> wrong;
  std::size_t at = 0;
  for (const step& s : steps_) {
    while (at != s.end && found[at] == after_[at]) ++at;
    if (at == s.end) continue;
    wrong.push_back(fmt::format("{}: at byte {} of the output, {:#x} should be {:#x}", s.name,
                                static_cast<std::ptrdiff_t>(at - s.out), found[at], after_[at]));
    at = s.end;
  }
  return wrong;
}

}  // namespace cases
