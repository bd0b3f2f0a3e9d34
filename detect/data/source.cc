#include "detect/data/source.h"

#include <fmt/core.h>
#include <fnmatch.h>
#include <unistd.h>

#include <utility>

#include "berth/train/tfrecord.h"
#include "detect/data/formats/foreign.h"
#include "detect/data/repair.h"
#include "detect/image/codecs.h"
#include "detect/video/video_reader.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;
using Kind = VideoInput::Kind;

constexpr FindingKind kUnreadVideo{"video", "videos, left out where only images are read"};
constexpr uint64_t kMaxListBytes = uint64_t{256} << 20;
constexpr size_t kSniffBytes = 4096;

std::string start_of(const std::string& path) {
  try {
    return is_file(path) ? read_start(path, 12) : "";
  } catch (const FileError&) {
    return {};
  }
}

// For a file that a folder or a glob gave.
bool is_video(const std::string& path) {
  return is_named_like_video(path) || (kind_of(path) == FileKind::kOther && starts_like_video(start_of(path)));
}

Files files_under(std::string folder, Findings& findings) {
  while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
  Inventory inventory;
  const FileList files = inventory.files_under(folder);
  for (const std::string& error : inventory.listing_errors()) findings.note(kUnlistedFolder, error);
  return paths_of(files);
}

// A part of the pattern that has "**" stands for any number of folders, and then for a name unless it is only that.
bool matches_glob(std::string_view path, std::string_view pattern) {
  const std::vector<std::string_view> names = split_text(path, "/");
  // Whether the parts so far can stand for the first i names.
  std::vector<bool> reached(names.size() + 1);
  reached[0] = true;
  for (const std::string_view part : split_text(pattern, "/")) {
    if (part.find("**") != std::string_view::npos) {
      std::fill(std::find(reached.begin(), reached.end(), true), reached.end(), true);
    }
    if (part == "**") continue;
    for (size_t i = names.size(); i > 0; --i) {
      reached[i] = reached[i - 1] && fnmatch(std::string(part).c_str(), std::string(names[i - 1]).c_str(), 0) == 0;
    }
    reached[0] = false;
  }
  return reached.back();
}

Files matching_files(const std::string& pattern, Findings& findings) {
  const size_t deep = pattern.find("**");
  if (deep == std::string::npos) {
    const std::vector<fs::path> matches = list_shards(pattern);
    return {matches.begin(), matches.end()};
  }
  const std::string top(folder_of(std::string_view(pattern).substr(0, pattern.find_first_of("*?["))));
  const std::string whole = top.empty() ? "./" + pattern : pattern;
  Files files = files_under(top.empty() ? "." : top, findings);
  std::erase_if(files, [&](const std::string& file) { return !matches_glob(file, whole); });
  return files;
}

// Appends what comes next on standard input. False at its end.
bool read_input(std::string& bytes) {
  if (bytes.size() > kMaxImageFileBytes) {
    throw FileError(fmt::format("standard input: holds an image or a list of over {} bytes", kMaxImageFileBytes));
  }
  char piece[1 << 16];
  ssize_t count = 0;
  while ((count = read(STDIN_FILENO, piece, sizeof piece)) < 0) {
    if (errno != EINTR) throw file_error("standard input", "read");
  }
  bytes.append(piece, count);
  return count > 0;
}

// Whether a second JPEG or PNG starts right after one ends, from about `from` on. A phone's photo also has several
// JPEGs, and lists them in an MPF segment.
bool has_second_image(std::string_view bytes, size_t from) {
  const std::string_view tail = bytes.substr(from - std::min<size_t>(from, 16));
  if (bytes.starts_with("\x89PNG")) return contains_any(tail, {"IEND\xAE\x42\x60\x82\x89PNG"});
  return bytes.starts_with("\xFF\xD8") && contains_any(tail, {"\xFF\xD9\xFF\xD8\xFF"}) &&
         bytes.find(std::string_view("MPF\0", 4)) == std::string_view::npos;
}

class SourceList {
 public:
  void add(const std::string& source) {
    if (source.empty()) throw FileError("a source is empty, expected a file, a folder, a camera or a URL");
    if (source == "-") return add_standard_input();
    const fs::file_type type = type_of(source);
    if (type == fs::file_type::character) return add_camera(source);
    if (type == fs::file_type::regular && extension_of(source) == ".txt") {
      return add_list(read_text(source, kMaxListBytes), source, fs::path(source).parent_path());
    }
    if (type == fs::file_type::not_found || type == fs::file_type::none) {
      if (source.find_first_not_of("0123456789") == std::string::npos) return add_camera("/dev/video" + source);
      if (const std::optional<VideoInput> url = url_input(source)) return add_url(*url);
    }
    add_path(source);
  }

  // A file, a folder or a glob.
  void add_path(const std::string& path) {
    const fs::file_type type = type_of(path);
    if (type == fs::file_type::regular) return add_named_file(path);
    if (type == fs::file_type::fifo) return add_video({Kind::kPipe, path, path, std::string(stem_of(path))});
    const size_t before = images_.size() + result_.videos.size();
    for (const std::string& file :
         type == fs::file_type::directory ? files_under(path, findings_) : matching_files(path, findings_)) {
      if (is_named_like_image(file)) images_.push_back({{file}});
      if (is_video(file)) add_video_file(file);
    }
    if (images_.size() + result_.videos.size() == before) {
      throw FileError(path + ": holds no video, and no JPEG, PNG, WebP, TIFF or BMP image");
    }
  }

  // Counts the videos in a finding, and forgets them.
  void leave_out_videos(const std::string& source) {
    if (images_.empty()) throw FileError(source + ": is or holds only video, which PredictionStream reads");
    for (const VideoInput& video : std::exchange(result_.videos, {})) findings_.note(kUnreadVideo, video.name);
    result_.images_before.clear();
  }

  // Checks that the images decode.
  Sources finish() {
    for (size_t i = 0; i < images_.size(); ++i) images_[i].image.id = std::to_string(i);
    try {
      if (!images_.empty()) result_.images = clean_split({.images = std::move(images_)}, {}, findings_);
    } catch (const FileError& error) {
      if (result_.videos.empty()) throw;
      findings_.note(kUnreadableImage, error.what());
    }
    // The ids tell which images are left.
    for (size_t& count : result_.images_before) {
      const auto is_before = [count](const LabelledImage& image) { return std::stoull(image.id) < count; };
      count = std::ranges::partition_point(result_.images, is_before) - result_.images.begin();
    }
    for (LabelledImage& image : result_.images) image.id.clear();
    result_.findings = findings_.list();
    return std::move(result_);
  }

 private:
  void add_video(VideoInput video) {
    result_.videos.push_back(std::move(video));
    result_.images_before.push_back(images_.size());
  }

  void add_video_file(const std::string& path) { add_video({Kind::kFile, path, path, std::string(stem_of(path))}); }

  void add_encoded_image(const std::string& name, std::string bytes) {
    const auto kept = std::make_shared<const std::string>(std::move(bytes));
    images_.push_back({{.path = name, .checksum = crc64(*kept), .embedded = [kept] { return *kept; }}, "the source"});
  }

  // Its contents decide, unless its name does.
  void add_named_file(const std::string& path) {
    if (is_named_like_video(path) || extension_of(path) == ".gif") return add_video_file(path);
    if (is_named_like_image(path) || starts_like_image(start_of(path))) return images_.push_back({{path}});
    const std::string_view kind = describe_by_name(path);
    if (!kind.empty()) throw FileError(fmt::format("{}: is {}", path, kind));
    add_video_file(path);
  }

  void add_camera(const std::string& device) {
    if (type_of(device) != fs::file_type::character) throw FileError(device + ": there is no such camera");
    add_video({Kind::kCamera, fs::canonical(device), device, std::string(stem_of(device)), true});
  }

  void add_url(const VideoInput& url) {
    if (!url.is_image) return add_video(url);
    add_encoded_image(url.name, encode_png(VideoReader(url, 1, false).next().value().image));
  }

  // A relative path is looked for beside the list, and then in the current folder. A list names no camera and no URL,
  // so that a file from elsewhere cannot have one opened.
  void add_list(std::string_view text, const std::string& name, const fs::path& folder) {
    if (trim(text).empty()) throw FileError(name + ": is empty, expected a path on each line");
    for (const std::string_view line : split_text(text, "\r\n")) {
      const std::string path(trim(line));
      if (path.empty()) continue;
      try {
        if (const std::optional<VideoInput> url = url_input(path)) {
          throw FileError(url->name + ": a list holds only files and folders. Give a stream as a source of its own");
        }
        std::error_code ignored;
        add_path(fs::exists(folder / path, ignored) ? (folder / path).string() : path);
      } catch (const FileError& error) {
        throw FileError(fmt::format("{}: {}", name, error.what()));
      }
    }
  }

  void add_standard_input() {
    if (std::exchange(has_read_input_, true)) throw FileError("standard input is given twice as a source");
    if (isatty(STDIN_FILENO) != 0) throw FileError("standard input is a terminal; pipe an image or a video into it");
    std::string bytes;
    while (bytes.size() < kSniffBytes && read_input(bytes)) {
    }
    if (bytes.empty()) throw FileError("standard input is empty, expected an image, a video or a list of paths");

    const std::string_view start = std::string_view(bytes).substr(0, kSniffBytes);
    const auto is_text = [](unsigned char c) { return c >= ' ' || c == '\n' || c == '\r' || c == '\t'; };
    if (std::ranges::all_of(start, is_text) && !start.starts_with("YUV4MPEG2") && !start.starts_with("P6\n")) {
      while (read_input(bytes)) {
      }
      if (bytes.starts_with(kByteOrderMark)) bytes.erase(0, kByteOrderMark.size());
      return add_list(bytes, "standard input", {});
    }
    if (starts_like_image(bytes)) {
      for (size_t seen = 0; !has_second_image(bytes, seen);) {
        seen = bytes.size();
        if (!read_input(bytes)) return add_encoded_image("stdin", std::move(bytes));
      }
    }
    // A file that the shell has redirected can seek.
    add_video(is_file("/dev/stdin") ? VideoInput{Kind::kFile, "/dev/stdin", "stdin", "stdin"}
                                    : VideoInput{Kind::kPipe, "", "stdin", "stdin", false, false, std::move(bytes)});
  }

  std::vector<RawImage> images_;
  Sources result_;
  Findings findings_;
  bool has_read_input_ = false;
};

}  // namespace

Sources list_sources(const std::vector<std::string>& sources) {
  if (sources.empty()) throw FileError("there is no source, expected a file, a folder, a camera or a URL");
  SourceList list;
  for (const std::string& source : sources) list.add(source);
  return list.finish();
}

ImageSource read_source(const fs::path& source) {
  SourceList list;
  list.add_path(source);
  list.leave_out_videos(source);
  Sources sources = list.finish();
  return {std::move(sources.images), std::move(sources.findings)};
}

}  // namespace berth::detect
