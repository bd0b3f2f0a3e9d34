#pragma once

#include <string_view>

namespace berth {

enum class LogLevel { kInfo, kWarning, kError };

// Writes one line to standard error, whole even among threads. BERTH_MIN_LOG_LEVEL, or else TF_CPP_MIN_LOG_LEVEL,
// filters it: 0 shows all, 1 no info, 2 no warnings, 3 no errors.
void log(LogLevel level, std::string_view text);

// The same, unless this process has logged that text before.
void log_once(LogLevel level, std::string_view text);

}  // namespace berth
