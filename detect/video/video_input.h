#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace berth::detect {

// Where a video comes from.
struct VideoInput {
  enum class Kind : uint8_t { kFile, kPipe, kCamera, kUrl };

  Kind kind = Kind::kFile;
  std::string address;       // A path or a URL. Empty for a pipe on standard input.
  std::string name;          // For results and messages. It holds no password.
  std::string stem;          // For the names of the files of results.
  bool is_live = false;      // Its frames come at their own pace.
  bool is_image = false;     // A URL that is named like an image.
  std::string start;         // The bytes that have been read from a pipe already.
  bool is_playlist = false;  // Its segments wait on the server, and it may be a finished recording.
};

bool is_named_like_video(std::string_view path);
// By the first 12 bytes, for the containers that phones and cameras write.
bool starts_like_video(std::string_view start);

// With stars for the secrets of each URL in it, as in VideoInput::name.
std::string hide_secrets_of_urls(std::string text);

// Nothing unless `text` starts as a URL does. Throws FileError for a protocol that Berth does not read.
std::optional<VideoInput> url_input(const std::string& text);

}  // namespace berth::detect
