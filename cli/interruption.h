#pragma once

#include <string>

namespace berth::cli {

// From now on the first SIGINT or SIGTERM only leaves a note, so that it cannot cut a file short. A second one is
// fatal.
void defer_interruption();

// If there is such a note, prints `farewell` and ends the process by that signal.
void stop_if_interrupted(const std::string& farewell);

}  // namespace berth::cli
