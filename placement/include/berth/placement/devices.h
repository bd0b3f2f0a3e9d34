// Listing and dividing devices, under TensorFlow's names. All of it is thread-safe, and none of it opens a device.
//
// A `type` is "CPU" or "GPU" in any case, or empty for all. A type's visible and logical devices are fixed once one of
// them has been named or listed as a logical device: after that, asking for anything else throws InvalidArgument.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "berth/placement/device.h"

namespace berth {

struct PhysicalDevice {
  std::string name;  // "/physical_device:GPU:0"
  std::string device_type;
  int index = 0;
  std::string model;
  std::string description;
  size_t total_memory = 0;
  std::string uuid;
  std::optional<int> smi_index;  // The number that nvidia-smi gives the card.

  bool operator==(const PhysicalDevice&) const = default;
};

// Includes devices hidden by set_visible_devices(). A card that is present but unusable is left out, with a warning.
std::vector<PhysicalDevice> list_physical_devices(std::string_view type = {});
std::vector<Device> list_logical_devices(std::string_view type = {});

// Those on which this process has an allocator.
std::vector<Device> devices_in_use();

// Logical devices are numbered from zero over the visible ones, in the order given. Without a `type`, this changes the
// types that `devices` holds. set_visible_devices({}, "GPU") hides every GPU; the CPU cannot be hidden.
void set_visible_devices(const std::vector<PhysicalDevice>& devices, std::string_view type = {});
std::vector<PhysicalDevice> get_visible_devices(std::string_view type = {});

struct LogicalDeviceConfiguration {
  // In bytes, for the pool alone. Those without a limit share equally what the context and the others leave.
  std::optional<size_t> memory_limit;

  bool operator==(const LogicalDeviceConfiguration&) const = default;
};

// Splits a device into 1 to 1024 logical ones, each with its own allocator.
void set_logical_device_configuration(const PhysicalDevice& device,
                                      const std::vector<LogicalDeviceConfiguration>& parts);

// configure()'s allow_growth, for one device.
void set_memory_growth(const PhysicalDevice& device, bool enable);
bool get_memory_growth(const PhysicalDevice& device);

struct DeviceLocality {
  std::string bus_id;
  std::vector<std::string> links;  // The other logical devices whose memory this one can access directly.
};

struct DeviceAttributes {
  std::string name;  // "/device:GPU:0"
  std::string device_type;
  size_t memory_limit = 0;
  DeviceLocality locality;
  uint64_t incarnation = 0;  // Random, so it tells one run of a program from the next.
  std::string physical_device_desc;
};

std::vector<DeviceAttributes> list_local_devices();

// In bytes. Reserved memory is what the allocator has taken from the device, whether in use or cached.
struct MemoryInfo {
  size_t current = 0;
  size_t peak = 0;
  size_t reserved = 0;
  size_t peak_reserved = 0;
};

MemoryInfo get_memory_info(const Device& device);
// Lowers the peaks to the current values.
void reset_memory_stats(const Device& device);
// Gives cached pages back to the device, for other processes.
void release_cached_memory(const Device& device);

inline MemoryInfo get_memory_info(std::string_view name) { return get_memory_info(Device(name)); }
inline void reset_memory_stats(std::string_view name) { reset_memory_stats(Device(name)); }
inline void release_cached_memory(std::string_view name) { release_cached_memory(Device(name)); }

// As dry_run_device(), for a GPU with bfloat16 that need not be here, nor CUDA. Every workspace is at its cap.
Device dry_run_gpu();

}  // namespace berth
