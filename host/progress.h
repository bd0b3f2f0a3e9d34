#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace berth {

// While one lives, it takes the place of standard error for this thread's messages and status lines. None of its
// functions may throw.
class Console {
 public:
  enum class Kind { kFile, kTerminal, kNotebook };

  explicit Console(Kind kind);
  virtual ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  Kind kind() const { return kind_; }
  virtual void write(const std::string& text) = 0;
  // Only a notebook gets these two, since it draws the bar itself.
  virtual void show_bar(const std::string& text, double done) = 0;
  virtual void remove_bar() = 0;

 private:
  Kind kind_;
  Console* outer_;
};

void write_message(const std::string& text);

// Writes to standard error. Unlike fmt::print it does not throw if that fails, so work outlives a full log or a lost
// terminal.
template <class... Arguments>
void print_message(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write_message(fmt::format(format, std::forward<Arguments>(arguments)...));
}

// A status line on standard error. On a terminal it is redrawn in place; into a file it is a plain line now and then.
class Progress {
 public:
  Progress();
  ~Progress() { erase(); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // How long a line may be.
  int columns() const;
  // `done` is from 0 to 1. The text is ASCII.
  void update(const std::string& text, double done);
  // Prints a line that stays.
  void print(const std::string& line);

 private:
  void erase();

  Console::Kind kind_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
};

// "42s", "3m05s" or "2h07m".
std::string format_duration(double seconds);

}  // namespace berth
