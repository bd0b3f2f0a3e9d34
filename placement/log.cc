#include "berth/placement/log.h"

#include <fmt/core.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "environment.h"

namespace berth {
namespace {

void write_line(LogLevel level, std::string_view text) {
  constexpr std::string_view kPrefixes[] = {"", "warning: ", "error: "};
  const std::string line = fmt::format("berth: {}{}\n", kPrefixes[static_cast<int>(level)], text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

int min_level() {
  const auto variable = placement::first_variable({"BERTH_MIN_LOG_LEVEL", "TF_CPP_MIN_LOG_LEVEL"});
  if (!variable) return 0;
  const std::string_view value = variable->value;
  if (value.size() == 1 && value[0] >= '0' && value[0] <= '3') return value[0] - '0';
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    write_line(LogLevel::kWarning, fmt::format("{}={} is not 0, 1, 2 or 3; using 0", variable->name, value));
  }
  return 0;
}

}  // namespace

void log(LogLevel level, std::string_view text) {
  if (static_cast<int>(level) >= min_level()) write_line(level, text);
}

void log_once(LogLevel level, std::string_view text) {
  struct Seen {
    std::mutex mutex;
    std::set<std::string> texts;
  };
  static auto& seen = *new Seen;  // Never destroyed: destructors of globals may log.
  const std::lock_guard lock(seen.mutex);
  if (seen.texts.emplace(text).second) log(level, text);
}

}  // namespace berth
