#include "files.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <set>

#include "berth/allocator/error.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path, std::string_view action,
                       std::error_code error = {errno, std::generic_category()}) {
  throw FileError(fmt::format("{}: cannot be {}: {}", path.string(), action, error.message()));
}

auto open_file(const fs::path& path, const char* mode) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), mode));
  if (!file) fail(path, "opened");
  return file;
}

bool is_named_like_image(const fs::path& path) {
  // The second row has no decoder. It is here so that such images are reported, and do not silently go missing.
  static constexpr std::array kExtensions = {".jpg", ".jpeg", ".jfif", ".mpo",  ".png", ".webp", ".bmp",  //
                                             ".tif", ".tiff", ".heic", ".avif", ".gif", ".dng",  ".jp2"};
  return std::find(kExtensions.begin(), kExtensions.end(), lowercase(path.extension())) != kExtensions.end();
}

void gather_images(const fs::path& folder, std::set<fs::path>& visited, std::vector<fs::path>& images) {
  std::error_code error;
  if (!visited.insert(fs::canonical(folder, error)).second) return;
  for (const fs::directory_entry& entry : list_folder(folder)) {
    if (entry.is_directory(error)) {
      gather_images(entry.path(), visited, images);
    } else if (is_named_like_image(entry.path())) {
      images.push_back(entry.path());
    }
  }
}

}  // namespace

std::string read_file(const fs::path& path, uint64_t max_bytes) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) fail(path, "read", error);
  if (size > max_bytes) {
    throw FileError(fmt::format("{}: has {} bytes, and the limit is {}", path.string(), size, max_bytes));
  }
  const auto file = open_file(path, "rbe");
  std::string bytes(size, '\0');
  bytes.resize(std::fread(bytes.data(), 1, size, file.get()));
  if (std::ferror(file.get())) fail(path, "read");
  return bytes;
}

std::string read_text(const fs::path& path, uint64_t max_bytes) {
  const std::string bytes = read_file(path, max_bytes);
  if (bytes.find('\0') != std::string::npos || !decode_utf8(bytes)) {
    throw FileError(fmt::format("{}: is not UTF-8 text; save it as UTF-8", path.string()));
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string text;
  for (size_t i = bytes.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\r') {
      text += bytes[i];
    } else if (bytes[i + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

void write_file(const fs::path& path, std::string_view bytes) {
  const auto file = open_file(path, "wbe");
  if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() || std::fflush(file.get()) != 0) {
    fail(path, "written");
  }
}

std::optional<std::wstring> decode_utf8(std::string_view text) {
  std::wstring points(text.size(), 0);
  char* in = const_cast<char*>(text.data());
  auto* out = reinterpret_cast<char*>(points.data());
  size_t in_left = text.size();
  size_t out_left = points.size() * sizeof(wchar_t);
  iconv_t converter = iconv_open("WCHAR_T", "UTF-8");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left != 0) return std::nullopt;
  points.resize(points.size() - out_left / sizeof(wchar_t));
  return points;
}

std::string lowercase(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

std::vector<std::string_view> split_text(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (size_t begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, begin);
    pieces.push_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return pieces;
}

std::vector<fs::directory_entry> list_folder(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error); !error && it != fs::directory_iterator(); it.increment(error)) {
    if (!it->path().filename().native().starts_with('.')) entries.push_back(*it);
  }
  if (error) fail(folder, "listed", error);
  std::sort(entries.begin(), entries.end(),
            [](const auto& a, const auto& b) { return a.path().native() < b.path().native(); });
  return entries;
}

std::vector<fs::path> list_images(const fs::path& folder) {
  std::set<fs::path> visited;
  std::vector<fs::path> images;
  gather_images(folder, visited, images);
  return images;
}

fs::file_type type_of(const fs::path& path) {
  std::error_code error;
  return fs::status(path, error).type();
}

}  // namespace berth::detect
