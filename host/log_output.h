#pragma once

#include "berth/host/log.h"

namespace berth {

// Such as "berth: warning: ".
std::string_view log_prefix(LogLevel level);

// Gives one line to the sink, or else to standard error after `prefix`. No level filters it.
void write_log_line(LogLevel level, std::string_view prefix, std::string_view text);

// A warning that no level filters, unless this process has logged that text before. It is for work that runs on another
// device than was asked for: many set TF_CPP_MIN_LOG_LEVEL for TensorFlow's sake.
void always_warn_once(std::string_view text);

}  // namespace berth
