#pragma once

#include <string_view>

#include "berth/placement/device.h"

namespace berth::placement {

// Writes the device mapping once, and then each distinct op and device once, to standard error. The user asked for
// these lines by name, so no log level hides them.
void log_placement(std::string_view op_type, std::string_view name, const Device& device);

}  // namespace berth::placement
