#include "berth/host/log.h"

#include <fmt/core.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "host/environment.h"
#include "host/log_output.h"

namespace berth {
namespace {

struct Output {
  std::mutex mutex;
  LogSink sink;
};

Output& output() {
  static auto& instance = *new Output;  // Never destroyed: destructors of globals may log.
  return instance;
}

void write_line(LogLevel level, std::string_view text) { write_log_line(level, log_prefix(level), text); }

int min_level() {
  const auto variable = first_variable({"BERTH_MIN_LOG_LEVEL", "TF_CPP_MIN_LOG_LEVEL"});
  if (!variable) return 0;
  const std::string_view value = variable->value;
  if (value.size() == 1 && value[0] >= '0' && value[0] <= '3') return value[0] - '0';
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    write_line(LogLevel::kWarning, fmt::format("{}={} is not 0, 1, 2 or 3; using 0", variable->name, value));
  }
  return 0;
}

bool is_new(std::string_view text) {
  struct Seen {
    std::mutex mutex;
    std::set<std::string> texts;
  };
  static auto& seen = *new Seen;  // Never destroyed either.
  const std::lock_guard lock(seen.mutex);
  return seen.texts.emplace(text).second;
}

}  // namespace

std::string_view log_prefix(LogLevel level) {
  constexpr std::string_view kPrefixes[] = {"berth: ", "berth: warning: ", "berth: error: "};
  return kPrefixes[static_cast<int>(level)];
}

void write_log_line(LogLevel level, std::string_view prefix, std::string_view text) {
  const std::lock_guard lock(output().mutex);
  try {
    if (output().sink) return output().sink(level, text);
  } catch (...) {
    // Destructors log too, so nothing may escape.
  }
  const std::string line = fmt::format("{}{}\n", prefix, text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

LogSink set_log_sink(LogSink sink) {
  const std::lock_guard lock(output().mutex);
  return std::exchange(output().sink, std::move(sink));
}

void log(LogLevel level, std::string_view text) {
  if (static_cast<int>(level) >= min_level()) write_line(level, text);
}

void log_once(LogLevel level, std::string_view text) {
  if (is_new(text)) log(level, text);
}

void always_warn_once(std::string_view text) {
  if (is_new(text)) write_line(LogLevel::kWarning, text);
}

}  // namespace berth
