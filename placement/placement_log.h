#pragma once

#include <string>
#include <string_view>

#include "berth/placement/placement_log.h"

namespace berth::placement {

// Turns the log in TensorFlow's format on or off.
void set_text_log(bool on);
// Hands the record to every log that is on.
void publish(const PlacementRecord& record);

// As a JSON string, with invalid UTF-8 replaced.
std::string json_string(std::string_view text);

}  // namespace berth::placement
