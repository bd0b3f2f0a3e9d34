#include "detect/video/ffmpeg.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <mutex>
#include <optional>

#include "host/files.h"
#include "host/text.h"

namespace berth::detect {
namespace {

constexpr size_t kMaxProblems = 3;
constexpr size_t kMaxLineBytes = 16 << 10;  // A signed URL can take thousands, and the cause comes after it.
constexpr int kPipeBytes = 1 << 20;

pid_t spawn(std::vector<std::string> words, std::array<int, 4> descriptors, std::string_view name) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  // Copies with high numbers, as one of the originals may have the number that another is to get.
  std::array<Descriptor, 4> copies;
  for (size_t i = 0; i < copies.size(); ++i) {
    if (descriptors[i] >= 0) copies[i] = {fcntl(descriptors[i], F_DUPFD_CLOEXEC, copies.size()), name};
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int target = 0; const Descriptor& copy : copies) {
    copy.get() >= 0 ? posix_spawn_file_actions_adddup2(&actions, copy.get(), target)
                    : posix_spawn_file_actions_addopen(&actions, target, "/dev/null", O_RDWR, 0);
    ++target;
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t process = 0;
  const int error = posix_spawnp(&process, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return process;
  throw FileError(
      fmt::format("{}: video needs FFmpeg, and the program ffmpeg cannot be started: {}. Install it on "
                  "the PATH, for example with `apt-get install ffmpeg` or `conda install ffmpeg`",
                  name, std::generic_category().message(error)));
}

}  // namespace

Descriptor::Descriptor(int descriptor, std::string_view name) : descriptor_(descriptor) {
  if (descriptor < 0) throw file_error(name, "opened");
}

Descriptor::~Descriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

Channel Channel::from_child() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw file_error("a pipe from ffmpeg", "opened");
  return {{ends[0], {}}, {ends[1], {}}};
}

Channel Channel::to_child() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) throw file_error("a pipe to ffmpeg", "opened");
  setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &kPipeBytes, sizeof kPipeBytes);
  return {{ends[0], {}}, {ends[1], {}}};
}

FfmpegBuild find_ffmpeg(std::string_view name) {
  static std::mutex mutex;
  static std::optional<FfmpegBuild> found;
  const std::lock_guard lock(mutex);
  if (found) return *found;

  Channel output = Channel::from_child();
  Ffmpeg ffmpeg({"-version"}, {-1, output.childs.get(), -1}, name);
  output.childs = {};
  if (!ffmpeg.finish()) throw FileError(fmt::format("{}: video needs FFmpeg, and `ffmpeg -version` fails", name));
  std::string text(16 << 10, '\0');
  text.resize(std::max<ssize_t>(read(output.ours.get(), text.data(), text.size()), 0));
  // Version 5.1 renamed the option.
  const bool is_old = contains_any(text, {"libavformat    58.", "libavformat    59. 16"});
  return found.emplace(FfmpegBuild{{is_old ? "-vsync" : "-fps_mode", "passthrough"},
                                   text.find("--enable-libx264") != std::string::npos});
}

Ffmpeg::Ffmpeg(const std::vector<std::string>& arguments, std::array<int, 3> descriptors, std::string_view name) {
  std::vector<std::string> words{"ffmpeg", "-nostdin", "-hide_banner", "-nostats", "-loglevel", "repeat+level+warning"};
  words.insert(words.end(), arguments.begin(), arguments.end());
  // A frame then takes few reads. It is only slower if this fails.
  if (descriptors[1] >= 0) fcntl(descriptors[1], F_SETPIPE_SZ, kPipeBytes);
  Channel log = Channel::from_child();
  process_ = spawn(std::move(words), {descriptors[0], descriptors[1], log.childs.get(), descriptors[2]}, name);
  log_ = std::move(log.ours);
}

Ffmpeg::~Ffmpeg() {
  kill();
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool Ffmpeg::wait_for(std::span<pollfd> events, int milliseconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::milliseconds(milliseconds);
  std::vector<pollfd> all(events.begin(), events.end());
  all.emplace_back();
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (milliseconds >= 0 && left <= 0) return false;
    all.back() = {log_.get(), POLLIN};
    if (poll(all.data(), all.size(), milliseconds < 0 ? -1 : static_cast<int>(left)) < 0) {
      if (errno == EINTR) continue;
      throw file_error("ffmpeg's output", "read");
    }
    if (all.back().revents != 0) read_log();
    std::copy_n(all.begin(), events.size(), events.begin());
    if (std::ranges::any_of(events, [](const pollfd& event) { return event.revents != 0; })) return true;
  }
}

void Ffmpeg::kill() const { ::kill(-process_, SIGKILL); }

bool Ffmpeg::finish() {
  while (log_.get() >= 0) read_log();
  // The destructor reaps it. Until then no other process can get its number, and so kill() stays safe.
  siginfo_t ended{};
  while (waitid(P_PID, process_, &ended, WEXITED | WNOWAIT) < 0) {
    if (errno != EINTR) return problems_.empty();  // A program that ignores SIGCHLD gets no status.
  }
  if (ended.si_code != CLD_EXITED) problems_.push_back(fmt::format("ffmpeg ended by signal {}", ended.si_status));
  return ended.si_code == CLD_EXITED && ended.si_status == 0;
}

void Ffmpeg::read_log() {
  char bytes[4096];
  const ssize_t count = read(log_.get(), bytes, sizeof bytes);
  if (count < 0 && errno == EINTR) return;
  if (count <= 0) log_ = {};
  for (const char c : std::string_view(bytes, std::max<ssize_t>(count, 0))) {
    if (c == '\n') {
      note(std::exchange(unfinished_line_, {}));
    } else if (unfinished_line_.size() < kMaxLineBytes) {
      unfinished_line_ += c;
    }
  }
}

// A line is such as "[h264 @ 0x55d0] [error] Invalid NAL unit size".
void Ffmpeg::note(std::string_view line) {
  // The muxer of the decoded frames objects to two with one timestamp, and writes both.
  if (line.starts_with("[image2pipe")) return;
  for (const std::string_view level : {"[error] ", "[fatal] ", "[warning] "}) {
    const size_t at = line.find(level);
    if (at == std::string_view::npos) continue;
    std::string text(trim(line.substr(at + level.size())));
    const bool counts = level != "[warning] " || contains_any(text, {"corrupt"});
    if (!counts || text.empty() || std::ranges::count(problems_, text) > 0) return;
    if (problems_.size() == kMaxProblems) problems_.pop_back();
    problems_.push_back(std::move(text));
    return;
  }
}

}  // namespace berth::detect
