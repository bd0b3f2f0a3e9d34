// FFmpeg writes each frame to its standard output as a PPM image, after a line with its time to descriptor 3.
#include "detect/video/video_reader.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "detect/image/codecs.h"
#include "detect/video/ffmpeg.h"
#include "host/environment.h"
#include "host/files.h"
#include "host/text.h"

namespace berth::detect {
namespace {

using Kind = VideoInput::Kind;

// The formats that hold their own frames. A playlist, which names other files or URLs, is not among them.
constexpr const char* kFileFormats =
    "mov,matroska,avi,asf,flv,mpeg,mpegts,mpegvideo,mxf,ogg,dv,dhav,rm,nut,ivf,obu,m4v,h264,hevc,yuv4mpegpipe,gif,apng,"
    "mjpeg,mpjpeg,jpeg_pipe,png_pipe,ppm_pipe";
constexpr const char* kNetworkProtocols = "http,https,httpproxy,tcp,tls,udp,rtp,srtp,rtmp,rtmps,srt,crypto";
constexpr const char* kFileAddress = "file:/dev/stdin";  // Unlike pipe:0, it can seek.
constexpr const char* kPipeAddress = "pipe:0";
// A camera or stream has failed if it gives no frame for this long, and a second more for each one that is left out.
constexpr int kPatienceSeconds = 30;

std::vector<std::string> input_arguments(const VideoInput& input) {
  if (input.kind == Kind::kCamera) return {"-f", "v4l2", "-i", input.address};
  if (input.kind != Kind::kUrl) {
    const bool is_file = input.kind == Kind::kFile;
    return {"-protocol_whitelist",
            is_file ? "file" : "pipe",
            "-format_whitelist",
            kFileFormats,
            "-i",
            is_file ? kFileAddress : kPipeAddress};
  }
  std::vector<std::string> words{"-protocol_whitelist", kNetworkProtocols, "-i", input.address};
  // Over UDP, lost packets would smear the frames.
  if (input.address.starts_with("rtsp:")) words.insert(words.begin(), {"-rtsp_flags", "prefer_tcp"});
  // By default, FFmpeg 5.1 would trust any server with the URL's password.
  if (input.address.starts_with("https:")) {
    words.insert(words.begin(), {"-tls_verify", "1"});
    if (const auto trusted = first_variable({"SSL_CERT_FILE"})) {
      words.insert(words.begin(), {"-ca_file", std::string(trusted->value)});
    }
  }
  return words;
}

std::vector<std::string> decoding_arguments(const VideoInput& input, int stride) {
  std::vector<std::string> words{"-fflags", "+discardcorrupt", "-max_pixels", std::to_string(kMaxImagePixels)};
  const auto add = [&words](const std::vector<std::string>& more) {
    words.insert(words.end(), more.begin(), more.end());
  };
  // Decoding several frames at once would delay each.
  if (input.is_live) add({"-thread_type", "slice"});
  add(input_arguments(input));
  const std::string filters = fmt::format(
      "select='not(mod(n,{}))',settb=1/1000000,metadata=add:key=k:value=1,"
      "metadata=print:key=k:direct=1:file='pipe\\:3',scale=w='round(iw*sar)':h=ih",
      stride);
  add({"-map", "0:V:0", "-filter_threads", "1", "-vf", filters, "-pix_fmt", "rgb24", "-c:v", "ppm", "-threads", "1"});
  add(find_ffmpeg(input.name).keep_timing);
  add({"-avioflags", "direct", "-flush_packets", "1", "-f", "image2pipe", "pipe:1"});
  return words;
}

}  // namespace

class VideoReader::Decoder {
 public:
  Decoder(const VideoInput& input, int stride) : input_(input), stride_(stride), unsent_(std::move(input_.start)) {
    Descriptor source;
    if (input.kind == Kind::kFile || input.kind == Kind::kPipe) {
      source = {input.address.empty() ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                      : open(input.address.c_str(), O_RDONLY | O_CLOEXEC),
                input.name};
    }
    if (input.kind == Kind::kPipe) {
      Channel feed = Channel::to_child();
      feed_ = std::move(feed.ours);
      pipe_ = std::exchange(source, std::move(feed.childs));
    }
    Channel pixels = Channel::from_child();
    Channel times = Channel::from_child();
    ffmpeg_ = std::make_unique<Ffmpeg>(decoding_arguments(input, stride),
                                       std::array{source.get(), pixels.childs.get(), times.childs.get()}, input.name);
    pixels_.from = std::move(pixels.ours);
    times_.from = std::move(times.ours);
  }

  void kill() const { ffmpeg_->kill(); }

  std::optional<Frame> next() {
    const std::optional<std::string> magic = read_line(pixels_);
    const std::optional<std::string> size = read_line(pixels_);
    if (!read_line(pixels_)) return finish();
    const std::vector<std::string_view> sides = split_text(size.value(), " ");
    if (magic != "P6" || sides.size() != 2) throw FileError(input_.name + ": ffmpeg's output is no PPM image");
    Frame frame{.number = count_ * stride_};
    try {
      frame.image = Image(checked_size(to_integer(sides[0]).value_or(0), to_integer(sides[1]).value_or(0)));
    } catch (const Error& error) {
      throw FileError(fmt::format("{}: cannot be decoded: {}", input_.name, error.what()));
    }
    if (!read_all(pixels_, {reinterpret_cast<char*>(frame.image.at(0, 0)), frame.image.bytes().size()}))
      return finish();

    // Such as "frame:7    pts:280000  pts_time:0.28", and then "k=1".
    const std::string line = read_line(times_).value_or("");
    read_line(times_);
    const std::vector<std::string_view> words = split_text(line, " :");
    latest_time_ = (words.size() > 3 ? to_integer(words[3]) : std::nullopt).value_or(latest_time_);
    if (count_++ == 0) first_time_ = latest_time_;
    frame.seconds = (static_cast<double>(latest_time_) - static_cast<double>(first_time_)) / 1e6;
    return frame;
  }

 private:
  struct Output {
    Descriptor from;
    std::string ahead;  // Read, and not yet taken.
  };

  // Zero at the end. While it waits, it passes a pipe's bytes on to FFmpeg.
  size_t read_some(const Descriptor& from, std::span<char> to) {
    const bool may_stall = input_.kind == Kind::kCamera || input_.kind == Kind::kUrl;
    const int patience = kPatienceSeconds + std::min(stride_ - 1, 1'000'000);
    while (true) {
      pollfd events[] = {{from.get(), POLLIN},
                         unsent_.empty() ? pollfd{pipe_.get(), POLLIN} : pollfd{feed_.get(), POLLOUT}};
      if (!ffmpeg_->wait_for(events, may_stall ? 1000 * patience : -1)) {
        throw FileError(fmt::format("{}: has given no frame for {} seconds", input_.name, patience));
      }
      if (events[1].revents != 0) feed();
      if (events[0].revents == 0) continue;
      const ssize_t count = read(from.get(), to.data(), to.size());
      if (count >= 0) return count;
      if (errno != EINTR) throw file_error(input_.name, "read");
    }
  }

  void feed() {
    const bool sends = !unsent_.empty();
    if (!sends) unsent_.resize(1 << 16);
    const ssize_t count = sends ? send(feed_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT)
                                : read(pipe_.get(), unsent_.data(), unsent_.size());
    const bool is_over = count == 0 || (count < 0 && errno != EINTR && errno != EAGAIN);
    if (is_over && count < 0 && !sends) throw file_error(input_.name, "read");
    const size_t done = std::max<ssize_t>(count, 0);
    sends ? unsent_.erase(0, done) : unsent_.erase(done);
    if (!is_over) return;
    unsent_.clear();
    pipe_ = {};
    feed_ = {};
  }

  std::optional<std::string> read_line(Output& output) {
    constexpr size_t kMaxLineBytes = 256;
    while (output.ahead.find('\n') == std::string::npos) {
      char bytes[kMaxLineBytes];
      const size_t count = output.ahead.size() < kMaxLineBytes ? read_some(output.from, bytes) : 0;
      if (count == 0) return {};
      output.ahead.append(bytes, count);
    }
    std::string line = output.ahead.substr(0, output.ahead.find('\n'));
    output.ahead.erase(0, line.size() + 1);
    return line;
  }

  bool read_all(Output& output, std::span<char> to) {
    size_t done = output.ahead.copy(to.data(), to.size());
    output.ahead.erase(0, done);
    while (done < to.size()) {
      const size_t count = read_some(output.from, to.subspan(done));
      if (count == 0) return false;
      done += count;
    }
    return true;
  }

  // FFmpeg's own words, without the address that it was given.
  std::string causes() const {
    std::string text = fmt::format("{}", fmt::join(ffmpeg_->problems(), "; "));
    if (contains_any(text, {"matches no streams"})) return "it has no video track";
    if (contains_any(text, {"Format not on whitelist"})) return "it is a playlist, or in a format that holds no video";
    if (contains_any(text, {"moov atom not found"})) return "it lacks its index, so it was cut off or never finished";
    const std::string address = input_.kind == Kind::kFile   ? kFileAddress
                                : input_.kind == Kind::kPipe ? kPipeAddress
                                                             : input_.address;
    for (size_t at = 0; (at = text.find(address, at)) != std::string::npos;) {
      const bool is_prefix = text.compare(at + address.size(), 2, ": ") == 0;
      text.replace(at, address.size() + (is_prefix ? 2 : 0), is_prefix ? "" : input_.name);
      at += is_prefix ? 0 : input_.name.size();
    }
    if (input_.kind == Kind::kPipe && count_ == 0 && contains_any(text, {"partial file"})) {
      return "it has its index at the end, which a pipe cannot seek to. Give it as a file";
    }
    // The URLs of a playlist's segments inherit its password.
    return text.empty() ? "it has no frames" : hide_secrets_of_urls(text);
  }

  std::nullopt_t finish() {
    pixels_.from = {};
    const bool has_succeeded = ffmpeg_->finish();
    if (count_ == 0) throw FileError(fmt::format("{}: cannot be read as a video: {}", input_.name, causes()));
    // A live stream is joined between key frames and loses packets, so only a failed connection counts there.
    const auto counts = [this](const std::string& problem) {
      return !input_.is_live || contains_any(problem, {"Connection", "timed out", "Input/output", "No such device"});
    };
    if (has_succeeded && std::ranges::none_of(ffmpeg_->problems(), counts)) return std::nullopt;
    throw FileError(fmt::format("{}: {}, and {} frames of it could be read: {}", input_.name,
                                input_.is_live ? "broke off" : "is cut or damaged", count_, causes()));
  }

  VideoInput input_;
  int stride_;
  // A pipe's bytes go from `pipe_` through `unsent_` to `feed_`.
  std::string unsent_;
  Descriptor pipe_;
  Descriptor feed_;
  Output pixels_;
  Output times_;
  std::unique_ptr<Ffmpeg> ffmpeg_;
  int64_t count_ = 0;
  int64_t first_time_ = 0;  // In microseconds, as is the next.
  int64_t latest_time_ = 0;
};

VideoReader::VideoReader(const VideoInput& input, int stride, bool drops)
    : decoder_(std::make_unique<Decoder>(input, stride)), thread_([this, drops] { decode_all(drops); }) {}

VideoReader::~VideoReader() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  decoder_->kill();
  thread_.join();
}

void VideoReader::decode_all(bool drops) {
  std::exception_ptr failure;
  try {
    while (std::optional<Frame> frame = decoder_->next()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return drops || !frame_ || is_closing_; });
      if (is_closing_) return;
      frame_.swap(frame);
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  failure_ = failure;
  changed_.notify_all();
}

bool VideoReader::wait(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, time, [this] { return frame_ || has_ended_; });
}

std::optional<Frame> VideoReader::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return frame_ || has_ended_; });
  if (!frame_ && failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  changed_.notify_all();
  return std::exchange(frame_, std::nullopt);
}

}  // namespace berth::detect
