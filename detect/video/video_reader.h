#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "berth/detect/image.h"
#include "detect/video/video_input.h"

namespace berth::detect {

struct Frame {
  Image image;         // As a player shows it: upright, and with square pixels.
  int64_t number = 0;  // Among all of the video's frames.
  double seconds = 0;  // Since the first.
};

// Decodes a video, one frame ahead of its caller. Every failure is a FileError that names the video.
class VideoReader {
 public:
  // Gives every `stride`-th frame. If it `drops`, a new frame replaces one that has not been taken.
  VideoReader(const VideoInput& input, int stride, bool drops);
  ~VideoReader();
  VideoReader(const VideoReader&) = delete;
  VideoReader& operator=(const VideoReader&) = delete;

  // Whether next() is ready within that time.
  bool wait(std::chrono::milliseconds time);
  // Nothing at the end. A cut or damaged video throws there, after all its frames that decode.
  std::optional<Frame> next();

 private:
  class Decoder;

  void decode_all(bool drops);

  std::unique_ptr<Decoder> decoder_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Frame> frame_;
  bool has_ended_ = false;
  bool is_closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace berth::detect
