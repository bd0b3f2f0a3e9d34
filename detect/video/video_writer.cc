// FFmpeg gets the frames as uncompressed Matroska (RFC 9559), the simplest format that carries each one's time.
#include "detect/video/video_writer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <cmath>

#include "host/files.h"

namespace berth::detect {
namespace {

// Eight bytes, with the highest first.
std::string number(uint64_t value) {
  std::string bytes;
  for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(value >> shift);
  return bytes;
}

// An element's contents are `body`, and `more` bytes that the caller sends after it.
std::string element(std::string_view id, const std::string& body, uint64_t more = 0) {
  return std::string(id) + number(uint64_t{1} << 56 | (body.size() + more)) + body;
}

std::string matroska_header(ImageSize size, int64_t frame_microseconds) {
  const std::string ebml = element("\x1A\x45\xDF\xA3", element("\x42\x82", "matroska"));
  const std::string segment_of_unknown_size = "\x18\x53\x80\x67\xFF";
  const std::string info = element("\x15\x49\xA9\x66", element("\x2A\xD7\xB1", number(1000)));  // Times are in us.
  const std::string video =
      element("\xB0", number(size.width)) + element("\xBA", number(size.height)) + element("\x2E\xB5\x24", "RGB\x18");
  const std::string track = element("\xD7", number(1)) + element("\x73\xC5", number(1)) +  // Its number and UID.
                            element("\x83", number(1)) + element("\x86", "V_UNCOMPRESSED") +
                            element("\x23\xE3\x83", number(1000 * frame_microseconds)) + element("\xE0", video);
  return ebml + segment_of_unknown_size + info + element("\x16\x54\xAE\x6B", element("\xAE", track));
}

// A cluster with one key frame of track 1, up to that frame's pixels.
std::string cluster_header(int64_t microseconds, uint64_t bytes) {
  const std::string block = element("\xA3", std::string("\x81\0\0\x80", 4), bytes);
  return element("\x1F\x43\xB6\x75", element("\xE7", number(microseconds)) + block, bytes);
}

}  // namespace

VideoWriter::VideoWriter(std::filesystem::path path, bool is_endless)
    : path_(std::move(path)), is_endless_(is_endless) {}

VideoWriter::~VideoWriter() {
  try {
    finish();
  } catch (const std::exception&) {
    // The caller has another failure to report, or it would have called finish().
  }
}

void VideoWriter::add(Image frame, double seconds) {
  if (size_.width == 0) {
    size_ = frame.size();
    first_ = std::move(frame);
    first_seconds_ = seconds;
    return;
  }
  // Times must rise in the file's own unit too.
  constexpr int64_t kMinStep = 100;
  constexpr double kMaxSeconds = 1e9;
  const int64_t time = std::llround(std::clamp(seconds - first_seconds_, 0.0, kMaxSeconds) * 1e6);
  latest_time_ = std::max(time, latest_time_ + kMinStep);
  if (!first_.bytes().empty()) start(latest_time_);
  if (frame.size() != size_) frame = resize(frame, size_);
  write_frame(frame, latest_time_);
}

void VideoWriter::finish() {
  constexpr int64_t kLoneFrameMicroseconds = 40'000;
  if (!first_.bytes().empty()) start(kLoneFrameMicroseconds);
  if (!ffmpeg_) return;
  feed_ = {};
  if (!ffmpeg_->finish() || !ffmpeg_->problems().empty()) fail();
  ffmpeg_.reset();
}

void VideoWriter::start(int64_t frame_microseconds) {
  const Image first = std::exchange(first_, {});
  const FfmpegBuild build = find_ffmpeg(path_.native());
  std::vector<std::string> words{"-probesize", "32", "-f", "matroska", "-i", "pipe:0"};
  const auto add = [&words](const std::vector<std::string>& more) {
    words.insert(words.end(), more.begin(), more.end());
  };
  add({"-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-colorspace", "smpte170m"});
  // A slower preset would take more time than detection does.
  build.has_x264 ? add({"-c:v", "libx264", "-preset", "ultrafast"}) : add({"-c:v", "mpeg4", "-q:v", "3"});
  add(build.keep_timing);
  if (is_endless_) add({"-movflags", "frag_keyframe+empty_moov"});
  add({"-enc_time_base", "1/60000", "-f", "mp4", "-y", "file:/dev/stdout"});

  const Descriptor file(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path_.native());
  Channel feed = Channel::to_child();
  ffmpeg_ = std::make_unique<Ffmpeg>(words, std::array{feed.childs.get(), file.get(), -1}, path_.native());
  feed_ = std::move(feed.ours);
  feed.childs = {};
  send_all(matroska_header(size_, frame_microseconds));
  write_frame(first, 0);
}

void VideoWriter::write_frame(const Image& frame, int64_t microseconds) {
  if (!ffmpeg_) throw FileError(path_.string() + ": cannot be written after an earlier failure");
  send_all(cluster_header(microseconds, frame.bytes().size()));
  send_all({reinterpret_cast<const char*>(frame.bytes().data()), frame.bytes().size()});
}

void VideoWriter::send_all(std::string_view bytes) {
  while (!bytes.empty()) {
    pollfd writable{feed_.get(), POLLOUT};
    ffmpeg_->wait_for({&writable, 1});
    const ssize_t count = send(feed_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR && errno != EAGAIN) {
      feed_ = {};
      ffmpeg_->finish();
      fail();
    }
  }
}

void VideoWriter::fail() {
  const std::unique_ptr<Ffmpeg> failed = std::move(ffmpeg_);
  throw FileError(
      fmt::format("{}: cannot be written by ffmpeg: {}", path_.string(), fmt::join(failed->problems(), "; ")));
}

}  // namespace berth::detect
