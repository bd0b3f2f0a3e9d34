#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace berth::placement {

// A device string's fields. Either may be absent, but an index needs a type.
struct DeviceName {
  std::string type;  // In capitals.
  std::optional<int> index;
  std::string uuid;  // All or the start of a GPU's, in place of an index.
};

// Throws InvalidArgument, naming the part that is wrong.
DeviceName parse_device_name(std::string_view name);

// "gpu" and "cuda" give "GPU".
std::string canonical_type(std::string_view type);
bool is_valid_type(std::string_view type);

// "/device:GPU:0"
std::string canonical_name(std::string_view type, int index);

}  // namespace berth::placement
