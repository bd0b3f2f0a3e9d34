#include "detect/video/video_input.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "detect/data/listing.h"

namespace berth::detect {
namespace {

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(split_text(words, " "), word) > 0;
}

// With stars for its password, and for each value in its query that is named like a secret.
std::string without_secrets(std::string url) {
  const size_t host = url.find("://") + 3;
  // People leave '/' and '@' in a password unescaped, so it reaches to the last '@', unless that is in a path.
  const size_t at = url.rfind('@');
  const size_t colon = url.find(':', host);
  const size_t slash = url.find('/', host);
  if (at != std::string::npos && colon < std::min(at, slash)) {
    const bool is_port = slash < at && url.find_first_not_of("0123456789", colon + 1) == slash;
    if (!is_port) url.replace(colon + 1, at - colon - 1, "***");
  }
  for (size_t key = url.find_first_of("?&"); key != std::string::npos; key = url.find('&', key + 1)) {
    const size_t equals = url.find_first_of("=&", key + 1);
    if (equals == std::string::npos || url[equals] != '=') continue;
    if (contains_any(lowercase(url.substr(key, equals - key)), {"pas", "pwd", "token", "key", "secret", "sig", "auth"}))
      url.replace(equals + 1, url.find('&', equals) - equals - 1, "***");
  }
  return url;
}

}  // namespace

bool is_named_like_video(std::string_view path) {
  return is_among(
      extension_of(path),
      ".mp4 .m4v .mov .qt .3gp .3g2 .mkv .webm .avi .divx .wmv .asf .flv .f4v .mpg .mpeg .m2v .vob .ts .mts "
      ".m2ts .mxf .ogv .dv .dav .rm .rmvb .nut .ivf .y4m .mjpg .mjpeg .h264 .264 .h265 .265 .hevc");
}

bool starts_like_video(std::string_view start) {
  if (start.size() < 12) return false;
  const std::string_view brand = start.substr(8, 4);
  // Photos and sound use MP4's container too, under other brands.
  if (start.substr(4, 4) == "ftyp") return contains_any(brand, {"iso", "mp4", "qt", "avc", "3g", "M4V", "XAVC"});
  return start.starts_with("\x1A\x45\xDF\xA3") || (start.starts_with("RIFF") && brand == "AVI ");
}

std::string hide_secrets_of_urls(std::string text) {
  for (size_t at = 0; (at = text.find("://", at)) != std::string::npos;) {
    const std::string url = text.substr(at, text.find(' ', at) - at);
    const std::string hidden = without_secrets(url);
    text.replace(at, url.size(), hidden);
    at += hidden.size();
  }
  return text;
}

std::optional<VideoInput> url_input(const std::string& text) {
  const size_t end = text.find("://");
  const auto is_alphanumeric = [](unsigned char c) { return std::isalnum(c) != 0; };
  if (end == std::string::npos || end == 0 || !std::ranges::all_of(text.substr(0, end), is_alphanumeric)) return {};
  const std::string scheme = lowercase(text.substr(0, end));
  VideoInput input{.kind = VideoInput::Kind::kUrl, .address = scheme + text.substr(end), .name = without_secrets(text)};
  constexpr std::string_view kSchemes = "rtsp rtsps rtmp rtmps http https srt tcp udp";
  if (!is_among(scheme, kSchemes)) {
    throw FileError(fmt::format("{}: is no stream that Berth reads, whose protocols are: {}", input.name, kSchemes));
  }

  // A file on a web server can wait, and so loses no frame. Cameras also serve the formats that are left out here.
  const std::string path = input.name.substr(0, input.name.find_first_of("?#"));
  const bool has_path = scheme.starts_with("http") && path.find('/', end + 3) != std::string::npos;
  input.is_image = has_path && is_named_like_image(path) && extension_of(path) != ".gif";
  input.is_live = !has_path || is_among(extension_of(path), ".mjpg .mjpeg .ts .flv .asf .h264 .264 .h265 .265") ||
                  !(is_named_like_video(path) || is_named_like_image(path));
  input.is_playlist = has_path && extension_of(path) == ".m3u8";
  constexpr size_t kMaxStemBytes = 100;
  input.stem = input.is_live ? "stream" : stem_of(path).substr(0, kMaxStemBytes);
  return input;
}

}  // namespace berth::detect
