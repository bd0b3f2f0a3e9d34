// FFmpeg, as a child process. It gets files as open descriptors and never by name, and no shell is involved.
#pragma once

#include <poll.h>
#include <sys/types.h>

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace berth::detect {

// Owns a file descriptor, which other child processes do not inherit.
class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of a call that opens one. Throws FileError, with `name` and errno, if that failed.
  Descriptor(int descriptor, std::string_view name);
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Descriptor();

  int get() const { return descriptor_; }  // Negative if there is none, and poll() then ignores it.

 private:
  int descriptor_ = -1;
};

struct Channel {
  // A pipe, for what the child writes.
  static Channel from_child();
  // A socket, for what it reads. Unlike a pipe, that can be written after the child's end without a SIGPIPE.
  static Channel to_child();

  Descriptor ours;
  Descriptor childs;
};

// What the installed FFmpeg offers.
struct FfmpegBuild {
  std::vector<std::string> keep_timing;  // The output option under which it neither repeats nor drops frames.
  bool has_x264 = false;
};

// Throws FileError, which starts with `name` and says what to install, if there is no FFmpeg.
FfmpegBuild find_ffmpeg(std::string_view name);

// One run of the program, in a process group of its own, so that a terminal's Ctrl-C does not reach it.
class Ffmpeg {
 public:
  // `descriptors` become its 0, 1 and 3, and a negative one becomes /dev/null. `name` is for the FileError.
  Ffmpeg(const std::vector<std::string>& arguments, std::array<int, 3> descriptors, std::string_view name);
  // Kills it, if it still runs.
  ~Ffmpeg();
  Ffmpeg(const Ffmpeg&) = delete;
  Ffmpeg& operator=(const Ffmpeg&) = delete;

  // As poll(), and reads the log meanwhile, so that the program never waits for that. False if the time ran out.
  bool wait_for(std::span<pollfd> events, int milliseconds = -1);
  // The one method that another thread may call, at any time.
  void kill() const;
  // Waits for its end. True if its exit status was zero.
  bool finish();

  // The first few and the last of the errors, and of the reports of damaged data, that it has logged.
  const std::vector<std::string>& problems() const { return problems_; }

 private:
  void read_log();
  void note(std::string_view line);

  pid_t process_ = 0;
  Descriptor log_;
  std::string unfinished_line_;
  std::vector<std::string> problems_;
};

}  // namespace berth::detect
