#pragma once

/// \file
/// Paragraphs and tables for a terminal. All text is escaped on its way in.

#include <ncclpp/core/config.hpp>
#include <ncclpp/detail/health/escape.hpp>
#include <ncclpp/detail/health/file_tree.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

// The parameters of the terminal's "select graphic rendition".
namespace ink {
inline constexpr const char* plain = nullptr;
inline constexpr const char* bold = "1";
inline constexpr const char* red = "1;31";
inline constexpr const char* green = "32";
inline constexpr const char* yellow = "1;33";
inline constexpr const char* cyan = "36";
}  // namespace ink

struct cell {
  std::string text;
  const char* colour = ink::plain;
};

class page {
 public:
  page(std::size_t width, bool colour)
      : width_{std::max<std::size_t>(width, 2 * margin)}, colour_{colour} {}

  void gap() {
    if (text_.size() < 2 || text_[text_.size() - 2] != '\n') text_ += '\n';
  }

  // The label in the margin, and the body wrapped beside it. Lines after the first hang by `hang`.
  void paragraph(const cell& label, const cell& body, std::size_t hang = 0) {
    text_ += paint(label.text, label.colour) + std::string(margin - label.text.size(), ' ');
    std::size_t indent = margin;
    std::string line;
    for (const std::string& word : split(printable(body.text), " ")) {
      if (!line.empty() && indent + line.size() + 1 + word.size() > width_) {
        indent = margin + hang;
        text_ += paint(line, body.colour) + '\n' + std::string(indent, ' ');
        line.clear();
      }
      line += (line.empty() ? "" : " ") + word;
    }
    text_ += paint(line, body.colour) + '\n';
  }

  // The first row is the heading, and the first column lies in the margin.
  void table(std::vector<std::vector<cell>> rows) {
    std::vector<std::size_t> widths(rows.front().size());
    widths.front() = margin;
    for (cell& heading : rows.front()) heading.colour = ink::bold;
    for (std::vector<cell>& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) {
        row[i].text = printable(row[i].text);
        widths[i] = (std::max)(widths[i], row[i].text.size() + 2);
      }
    }
    for (const std::vector<cell>& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) {
        text_ += paint(row[i].text, row[i].colour);
        if (i + 1 < row.size()) text_.append(widths[i] - row[i].text.size(), ' ');
      }
      text_ += '\n';
    }
  }

  std::string take() { return std::move(text_); }

 private:
  static constexpr std::size_t margin = 9;

  std::string paint(const std::string& text, const char* colour) const {
    if (!colour_ || colour == ink::plain || text.empty()) return text;
    return fmt::format("\x1b[{}m{}\x1b[0m", colour, text);
  }

  std::size_t width_;
  bool colour_;
  std::string text_;
};

}  // namespace health::detail
NCCLPP_END_NAMESPACE
