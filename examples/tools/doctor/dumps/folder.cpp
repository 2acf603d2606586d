#include "folder.hpp"

#include <fmt/format.h>
#include <iconv.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>

#include "limits.hpp"
#include "parse.hpp"

namespace doctor::dumps {
namespace {

namespace fs = std::filesystem;

struct file_closer {
  void operator()(std::FILE* file) const { (void)std::fclose(file); }
};
using file_handle = std::unique_ptr<std::FILE, file_closer>;

file_handle opened(std::FILE* file) {
  if (file == nullptr) throw unreadable{std::strerror(errno)};
  return file_handle{file};
}

/// Takes the byte order from the mark at the start.
std::string utf8_of(std::string utf16) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw unreadable{"it is in UTF-16, which this system cannot convert"};
  }
  std::string utf8(utf16.size() / 2 * 3, '\0');
  char* from = utf16.data();
  char* to = utf8.data();
  std::size_t left = utf16.size();
  std::size_t room = utf8.size();
  iconv(converter, &from, &left, &to, &room);
  const int code = errno;
  iconv_close(converter);
  if (left != 0) throw unreadable{code == EINVAL ? "it is cut short" : "it is not valid UTF-16"};
  utf8.resize(utf8.size() - room);
  if (utf8.empty()) throw unreadable{"it is empty"};
  return utf8;
}

std::optional<document> read_file(const fs::path& path, std::size_t size, word_pool& words) {
  const file_handle file = opened(std::fopen(path.c_str(), "rb"));
  std::array<char, 2> start{};
  const std::string_view mark{start.data(), std::fread(start.data(), 1, start.size(), file.get())};
  std::rewind(file.get());
  if (mark != "\xff\xfe" && mark != "\xfe\xff") return parse_document(file.get(), words);

  std::string text(size, '\0');
  text.resize(std::fread(text.data(), 1, size, file.get()));
  text = utf8_of(std::move(text));
  return parse_document(opened(fmemopen(text.data(), text.size(), "rb")).get(), words);
}

struct listed_file {
  std::size_t size = 0;
  std::string problem;  ///< Why it will not be opened, or empty.
};

listed_file look_at(const fs::directory_entry& entry) {
  std::error_code error;
  // Opening a named pipe would wait for ever.
  const std::uintmax_t size = entry.is_regular_file(error) ? entry.file_size(error) : UINTMAX_MAX;
  if (error) return {0, error.message()};
  if (size == UINTMAX_MAX) return {0, "it is not a regular file"};
  if (size == 0) return {0, "it is empty"};
  if (size <= limits::file_bytes) return {size, {}};
  return {0, fmt::format("it is larger than {} GiB", limits::file_bytes / limits::gibibyte)};
}

std::map<std::string, listed_file> list_files(const fs::path& folder) {
  std::map<std::string, listed_file> files;
  std::uint64_t bytes = 0;
  std::error_code error;
  for (fs::directory_iterator entry{folder, error}, end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    // A dump is hidden until it is whole.
    if (std::error_code ignored; name.front() == '.' || entry->is_directory(ignored)) continue;
    bytes += (files[name] = look_at(*entry)).size;
    if (files.size() > limits::files) {
      throw unreadable{fmt::format("it has more than {} files", limits::files)};
    }
    if (bytes > limits::folder_bytes) {
      throw unreadable{fmt::format("its files are larger than {} GiB in all",
                                   limits::folder_bytes / limits::gibibyte)};
    }
  }
  if (error) throw unreadable{error.message()};
  return files;
}

}  // namespace

evidence read_folder(const std::string& path) {
  evidence found;
  for (const auto& [name, listed] : list_files(path)) {
    try {
      if (!listed.problem.empty()) throw unreadable{listed.problem};
      std::optional<document> read = read_file(fs::path{path} / name, listed.size, found.words);
      if (!read) continue;
      read->name = name;
      found.documents.push_back(std::move(*read));
    } catch (const unreadable& problem) {
      found.skipped.push_back({name, problem.what()});
    }
  }
  return found;
}

}  // namespace doctor::dumps
