#include "berth/placement/devices.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/error.h"
#include "berth/host/log.h"
#include "placement/memory_budget.h"
#include "placement/nvidia/nvidia_card.h"
#include "placement/registry.h"

namespace berth {
namespace {

using placement::Family;
using placement::Hardware;
using placement::Registry;

constexpr size_t kMaxLogicalDevices = 1024;

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

PhysicalDevice describe(const Hardware& hardware) {
  return {.name = hardware.name(),
          .device_type = hardware.type,
          .index = hardware.index,
          .model = hardware.facts.model,
          .description = hardware.facts.description,
          .total_memory = hardware.facts.total_memory,
          .uuid = hardware.facts.uuid,
          .smi_index = hardware.facts.smi_index};
}

Hardware& hardware_of(const Registry::Locked& registry, const PhysicalDevice& device, std::string_view caller) {
  auto& hardware = registry->family(device.device_type).hardware();
  if (static_cast<size_t>(device.index) >= hardware.size()) {
    throw InvalidArgument(fmt::format("{}: there is no physical {} number {}; expected one of list_physical_devices()",
                                      caller, device.device_type, device.index));
  }
  return hardware[device.index];
}

// Warn about a GPU that is missing from the list because it is broken. Otherwise the program would probably fall back
// to the CPU without anyone noticing.
void warn_if_unusable(Family& family) {
  if (family.type() != "GPU" || family.is_hidden() || placement::cards_hidden_by_environment()) return;
  if (!family.hardware().empty()) return;
  if (const auto card = placement::find_nvidia_card()) {
    log_once(LogLevel::kWarning, placement::unusable_card(*card, family.absence()));
  }
}

[[noreturn]] void refuse_late(std::string_view caller, const Family& family) {
  throw InvalidArgument(
      fmt::format("{}: the {} devices cannot change once they have been named or listed as logical devices", caller,
                  family.type()));
}

}  // namespace

std::vector<PhysicalDevice> list_physical_devices(std::string_view type) {
  const Registry::Locked registry;
  std::vector<PhysicalDevice> devices;
  for (Family* family : registry->families(type)) {
    warn_if_unusable(*family);
    for (const Hardware& hardware : family->hardware()) devices.push_back(describe(hardware));
  }
  return devices;
}

std::vector<Device> list_logical_devices(std::string_view type) {
  const Registry::Locked registry;
  std::vector<Device> devices;
  for (Family* family : registry->families(type)) {
    warn_if_unusable(*family);
    for (Device::State& state : family->logical()) devices.emplace_back(state);
  }
  return devices;
}

std::vector<Device> devices_in_use() {
  const Registry::Locked registry;
  std::vector<Device> devices;
  for (Family* family : registry->families()) {
    if (!family->is_laid_out()) continue;
    for (Device::State& state : family->logical()) {
      if (state.allocator != nullptr) devices.emplace_back(state);
    }
  }
  return devices;
}

void set_visible_devices(const std::vector<PhysicalDevice>& devices, std::string_view type) {
  constexpr std::string_view kCaller = "set_visible_devices";
  if (devices.empty() && type.empty()) {
    throw InvalidArgument(R"(set_visible_devices: an empty list needs the type to hide, such as "GPU")");
  }
  const Registry::Locked registry;
  std::vector<std::pair<Family*, std::vector<int>>> changes;
  size_t covered = 0;
  for (Family* family : registry->families(type)) {
    std::vector<int> indices;
    for (const PhysicalDevice& device : devices) {
      const Hardware& hardware = hardware_of(registry, device, kCaller);
      if (hardware.type != family->type()) continue;
      if (contains(indices, hardware.index)) {
        throw InvalidArgument(fmt::format("{}: {} is listed twice", kCaller, hardware.name()));
      }
      indices.push_back(hardware.index);
    }
    if (indices.empty() && type.empty()) continue;
    covered += indices.size();
    changes.emplace_back(family, std::move(indices));
  }
  if (covered != devices.size()) {
    throw InvalidArgument(
        fmt::format("{}: only {} of the {} devices have the type {}", kCaller, covered, devices.size(), type));
  }
  for (const auto& [family, indices] : changes) {
    if (indices.empty() && family->type() == "CPU")
      throw InvalidArgument("set_visible_devices: the CPU cannot be hidden");
    if (family->is_laid_out() && indices != family->visible()) refuse_late(kCaller, *family);
  }
  for (auto& [family, indices] : changes) family->set_visible(std::move(indices));
}

std::vector<PhysicalDevice> get_visible_devices(std::string_view type) {
  const Registry::Locked registry;
  std::vector<PhysicalDevice> devices;
  for (Family* family : registry->families(type)) {
    for (const int index : family->visible()) devices.push_back(describe(family->hardware()[index]));
  }
  return devices;
}

void set_logical_device_configuration(const PhysicalDevice& device,
                                      const std::vector<LogicalDeviceConfiguration>& parts) {
  constexpr std::string_view kCaller = "set_logical_device_configuration";
  const Registry::Locked registry;
  Hardware& hardware = hardware_of(registry, device, kCaller);
  if (parts.empty() || parts.size() > kMaxLogicalDevices) {
    throw InvalidArgument(fmt::format("{}: got {} parts; expected 1 to {}", kCaller, parts.size(), kMaxLogicalDevices));
  }
  size_t left = hardware.facts.total_memory;
  for (const LogicalDeviceConfiguration& part : parts) {
    if (!part.memory_limit) continue;
    placement::require_limit_in_bytes(kCaller, *part.memory_limit);
    if (*part.memory_limit > left) {
      throw InvalidArgument(fmt::format("{}: a memory_limit is {} bytes; expected at most the {} that are left of {}",
                                        kCaller, *part.memory_limit, left, hardware.name()));
    }
    left -= *part.memory_limit;
  }
  const Family& family = registry->family(hardware.type);
  if (family.is_laid_out() && parts != hardware.parts) refuse_late(kCaller, family);
  hardware.parts = parts;
}

void set_memory_growth(const PhysicalDevice& device, bool enable) {
  const Registry::Locked registry;
  Hardware& hardware = hardware_of(registry, device, "set_memory_growth");
  if (hardware.in_use && enable != hardware.wants_growth()) {
    throw InvalidArgument(fmt::format("set_memory_growth: cannot change from {} to {}: {} is already in use",
                                      hardware.wants_growth(), enable, hardware.name()));
  }
  hardware.allow_growth = enable;
}

bool get_memory_growth(const PhysicalDevice& device) {
  const Registry::Locked registry;
  return placement::allows_growth(hardware_of(registry, device, "get_memory_growth"));
}

std::vector<DeviceAttributes> list_local_devices() {
  const std::vector<Device> devices = list_logical_devices();
  const Registry::Locked registry;
  std::vector<DeviceAttributes> listing;
  for (const Device& device : devices) {
    const Hardware& hardware = *device.state().hardware;
    DeviceLocality locality{.bus_id = hardware.facts.bus_id};
    for (const Device& other : devices) {
      const int physical = other.state().hardware->index;
      const bool reachable = physical == hardware.index || contains(hardware.facts.peers, physical);
      if (other != device && other.type() == device.type() && reachable) locality.links.push_back(other.name());
    }
    listing.push_back({.name = device.name(),
                       .device_type = device.type(),
                       .memory_limit = placement::memory_limit(device.state()),
                       .locality = std::move(locality),
                       .incarnation = device.state().incarnation,
                       .physical_device_desc = device.description()});
  }
  return listing;
}

MemoryInfo get_memory_info(const Device& device) {
  const Allocator* allocator = device.state().allocator;
  if (allocator == nullptr) return {};
  const auto stats = allocator->stats();
  return {.current = stats.in_use,
          .peak = stats.peak_in_use,
          .reserved = stats.reserved,
          .peak_reserved = stats.peak_reserved};
}

void reset_memory_stats(const Device& device) {
  if (Allocator* allocator = device.state().allocator) allocator->reset_peaks();
}

void release_cached_memory(const Device& device) {
  if (Allocator* allocator = device.state().allocator) allocator->release_cached_memory();
}

}  // namespace berth
