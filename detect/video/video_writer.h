#pragma once

#include <filesystem>
#include <memory>

#include "berth/detect/image.h"
#include "detect/video/ffmpeg.h"

namespace berth::detect {

// Writes an MP4 file in which each frame keeps its own time. An odd side grows by a pixel. Every failure is a
// FileError.
class VideoWriter {
 public:
  // The file must not exist. If the video `is_endless`, it is written in fragments, which need no index in memory.
  VideoWriter(std::filesystem::path path, bool is_endless);
  // Completes the file if it can.
  ~VideoWriter();
  VideoWriter(const VideoWriter&) = delete;
  VideoWriter& operator=(const VideoWriter&) = delete;

  // A frame of another size than the first is resized.
  void add(Image frame, double seconds);
  void finish();

 private:
  void start(int64_t frame_microseconds);
  void write_frame(const Image& frame, int64_t microseconds);
  void send_all(std::string_view bytes);
  [[noreturn]] void fail();

  std::filesystem::path path_;
  bool is_endless_;
  Image first_;  // It waits for the second, whose time gives the nominal frame rate.
  ImageSize size_;
  double first_seconds_ = 0;
  int64_t latest_time_ = 0;  // In microseconds.
  Descriptor feed_;
  std::unique_ptr<Ffmpeg> ffmpeg_;
};

}  // namespace berth::detect
