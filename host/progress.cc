#include "host/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

namespace berth {
namespace {

using Kind = Console::Kind;

thread_local Console* console = nullptr;

}  // namespace

Console::Console(Kind kind) : kind_(kind), outer_(std::exchange(console, this)) {}
Console::~Console() { console = outer_; }

void write_message(const std::string& text) {
  if (console != nullptr) return console->write(text);
  std::fputs(text.c_str(), stderr);
}

Progress::Progress()
    : kind_(console != nullptr           ? console->kind()
            : isatty(STDERR_FILENO) != 0 ? Kind::kTerminal
                                         : Kind::kFile) {}

int Progress::columns() const {
  if (kind_ != Kind::kTerminal) return INT_MAX;
  winsize window{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
}

void Progress::update(const std::string& text, double done) {
  if (kind_ == Kind::kNotebook) {
    drawn_ = true;
    return console->show_bar(text, done);
  }
  if (kind_ == Kind::kFile) {
    if (done < 1 && std::chrono::steady_clock::now() - last_line_ > std::chrono::seconds(30)) {
      print(fmt::format("{} ({:.0f}%)", text, 100 * done));
    }
    return;
  }
  const int width = columns();
  const int room = std::min(width - static_cast<int>(text.size()) - 4, 20);
  const std::string bar = room < 4 ? "" : fmt::format(" [{:<{}}]", std::string(std::lround(done * room), '#'), room);
  // A line that wrapped could not be redrawn. The cursor is left at its start, so that a message overwrites it.
  print_message("{}\x1b[K\r", (text + bar).substr(0, width - 1));
  drawn_ = true;
}

void Progress::print(const std::string& line) {
  erase();
  print_message("{}\n", line);
  last_line_ = std::chrono::steady_clock::now();
}

void Progress::erase() {
  if (drawn_) kind_ == Kind::kNotebook ? console->remove_bar() : write_message("\x1b[K");
  drawn_ = false;
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  return whole < 3600 ? fmt::format("{}m{:02}s", whole / 60, whole % 60)
                      : fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

}  // namespace berth
