// Whole files, with every failure a FileError that names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace berth::detect {

inline constexpr uint64_t kMaxImageFileBytes = uint64_t{1} << 30;

std::string read_file(const std::filesystem::path& path, uint64_t max_bytes);
// UTF-8, without its byte order mark, and with every line ending as '\n'.
std::string read_text(const std::filesystem::path& path, uint64_t max_bytes);
void write_file(const std::filesystem::path& path, std::string_view bytes);

// The code points, or nothing if `text` is not UTF-8.
std::optional<std::wstring> decode_utf8(std::string_view text);
std::string lowercase(std::string text);  // ASCII only, whatever the locale.
// The pieces between any of `separators`, without the empty ones.
std::vector<std::string_view> split_text(std::string_view text, std::string_view separators);

// These leave out hidden entries and follow links.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder);
// The files named like images in a folder and its subfolders, sorted.
std::vector<std::filesystem::path> list_images(const std::filesystem::path& folder);

// The type behind any links, or not_found or none if the path cannot be reached.
std::filesystem::file_type type_of(const std::filesystem::path& path);
inline bool is_folder(const std::filesystem::path& path) {
  return type_of(path) == std::filesystem::file_type::directory;
}
inline bool is_file(const std::filesystem::path& path) { return type_of(path) == std::filesystem::file_type::regular; }

}  // namespace berth::detect
