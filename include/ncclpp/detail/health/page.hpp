#pragma once

/// \file
/// Paragraphs and tables for a terminal. Control characters and invalid UTF-8 are escaped.

#include <ncclpp/detail/health/file_tree.hpp>
#include <ncclpp/detail/health/wording.hpp>

#include <fmt/format.h>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

// Control characters, and those that break lines or change the direction of writing.
inline bool is_display_control(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x61c || code == 0x200e ||
         code == 0x200f || (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

inline std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const character next = first_character(text);
    const std::string_view bytes = text.substr(0, next.size);
    if (next.code && !is_display_control(*next.code)) {
      out += bytes;
    } else {
      for (const char byte : bytes)
        out += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    }
    text.remove_prefix(next.size);
  }
  return out;
}

// The parameters of ANSI escape sequences for colours and bold type.
namespace ansi {
inline constexpr const char* plain = nullptr;
inline constexpr const char* bold = "1";
inline constexpr const char* red = "1;31";
inline constexpr const char* green = "32";
inline constexpr const char* yellow = "1;33";
inline constexpr const char* cyan = "36";
}  // namespace ansi

struct cell {
  std::string text;
  const char* colour = ansi::plain;
};

class page {
 public:
  page(std::size_t width, bool colour)
      : width_{std::max<std::size_t>(width, 2 * margin)}, colour_{colour} {}

  void blank_line() {
    if (text_.size() < 2 || text_[text_.size() - 2] != '\n') text_ += '\n';
  }

  // The label in the margin, and the body wrapped beside it. Later lines are indented more.
  void paragraph(const cell& label, const cell& body, std::size_t extra_indent = 0) {
    text_ += coloured(label.text, label.colour) + std::string(margin - label.text.size(), ' ');
    std::size_t indent = margin;
    std::string line;
    for (const std::string& word : split(printable(body.text), " ")) {
      if (!line.empty() && indent + line.size() + 1 + word.size() > width_) {
        indent = margin + extra_indent;
        text_ += coloured(line, body.colour) + '\n' + std::string(indent, ' ');
        line.clear();
      }
      line += (line.empty() ? "" : " ") + word;
    }
    text_ += coloured(line, body.colour) + '\n';
  }

  // The first row is the heading, and the first column lies in the margin.
  void table(std::vector<std::vector<cell>> rows) {
    std::vector<std::size_t> widths(rows.front().size());
    widths.front() = margin;
    for (cell& heading : rows.front()) heading.colour = ansi::bold;
    for (std::vector<cell>& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) {
        row[i].text = printable(row[i].text);
        widths[i] = (std::max)(widths[i], row[i].text.size() + 2);
      }
    }
    for (const std::vector<cell>& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) {
        text_ += coloured(row[i].text, row[i].colour);
        if (i + 1 < row.size()) text_.append(widths[i] - row[i].text.size(), ' ');
      }
      text_ += '\n';
    }
  }

  std::string take() { return std::move(text_); }

 private:
  static constexpr std::size_t margin = 9;

  std::string coloured(const std::string& text, const char* colour) const {
    if (!colour_ || colour == ansi::plain || text.empty()) return text;
    return fmt::format("\x1b[{}m{}\x1b[0m", colour, text);
  }

  std::size_t width_;
  bool colour_;
  std::string text_;
};

}  // namespace health::detail
NCCLPP_END_NAMESPACE
