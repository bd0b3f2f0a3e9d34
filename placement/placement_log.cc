#include "placement_log.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <unordered_set>

#include "berth/placement/devices.h"

namespace berth::placement {
namespace {

constexpr std::string_view kTask = "/job:localhost/replica:0/task:0";

// As in TensorFlow, the CPU has no line beside accelerators.
std::string device_mapping() {
  std::vector<Device> devices = list_logical_devices();
  const auto is_cpu = [](const Device& device) { return device.type() == "CPU"; };
  if (!std::all_of(devices.begin(), devices.end(), is_cpu)) std::erase_if(devices, is_cpu);
  std::string text = "Device mapping:\n";
  for (const Device& device : devices) text += fmt::format("{}{} -> {}\n", kTask, device.name(), device.description());
  return text;
}

}  // namespace

void log_placement(std::string_view op_type, std::string_view name, const Device& device) {
  struct Written {
    std::mutex mutex;
    std::unordered_set<std::string> lines;
  };
  static auto& written = *new Written;  // Never destroyed: destructors of globals may run ops.
  const std::string line =
      fmt::format("{}: ({}): {}{}\n", name.empty() ? op_type : name, op_type, kTask, device.name());
  const std::lock_guard lock(written.mutex);
  if (written.lines.contains(line)) return;
  const std::string text = written.lines.empty() ? device_mapping() + line : line;
  std::fwrite(text.data(), 1, text.size(), stderr);
  written.lines.insert(line);
}

}  // namespace berth::placement
