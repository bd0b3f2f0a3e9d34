#include "berth/placement/devices.h"

#include "berth/allocator/bytes.h"
#include "berth/placement/scope.h"
#include "command.h"

namespace berth::cli {
namespace {

class Devices final : public Command {
 public:
  void declare(Options& /*options*/) override {}

  Report run() override {
    Report report{.json = {{"devices", nlohmann::ordered_json::array()}}};
    for (const PhysicalDevice& device : list_physical_devices()) {
      const std::string name = fmt::format("/device:{}:{}", device.device_type, device.index);
      report.text += fmt::format("{:<14} {:>10}  {}\n", name, format_bytes(device.total_memory), device.description);
      report.json["devices"].push_back({{"name", name},
                                        {"type", device.device_type},
                                        {"index", device.index},
                                        {"model", device.model},
                                        {"total_memory_bytes", device.total_memory},
                                        {"description", device.description}});
    }
    try {
      const auto [device, reason] = default_device(/*announce=*/false);
      report.text += fmt::format("The default is {}, because {}\n", device.name(), reason);
      report.json.update({{"default", device.name()}, {"reason", reason}});
    } catch (const DeviceError& error) {
      report.text += fmt::format("There is no default device: {}\n", error.what());
      report.json.update({{"default", nullptr}, {"reason", error.what()}});
    }
    return report;
  }
};

}  // namespace

std::unique_ptr<Command> devices_command() { return std::make_unique<Devices>(); }

}  // namespace berth::cli
