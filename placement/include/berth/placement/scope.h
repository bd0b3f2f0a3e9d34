#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "berth/placement/device.h"

namespace berth {

// Places the ops that this thread runs while the scope lives. Nested scopes merge field by field, and the inner one
// wins; "" changes nothing, and std::nullopt leaves all enclosing scopes.
class DeviceScope {
 public:
  explicit DeviceScope(std::string_view name);
  explicit DeviceScope(const Device& device);
  explicit DeviceScope(std::nullopt_t);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
};

struct DeviceChoice {
  Device device;
  std::string reason;  // Such as "no NVIDIA driver is installed".
};

// Where an op runs that has no scope and no inputs, and why.
DeviceChoice default_device();

// The innermost scope's device, or else the default one.
Device current_device();

// Decides where an op runs, and logs it: on the scope's device, else on `inputs`' (null if it has none), else on the
// default device. `name` is the user's name for the op, and may be empty.
Device place(std::string_view op_type, std::string_view name, const Device* inputs);

}  // namespace berth
