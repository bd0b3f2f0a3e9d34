#include "default_device.h"

#include <fmt/format.h>

#include "berth/allocator/error.h"
#include "berth/placement/log.h"
#include "nvidia_card.h"
#include "registry.h"
#include "switches.h"

namespace berth {
namespace placement {
namespace {

// The visible GPUs in the order in which to try them, or why there are none.
struct Candidates {
  std::vector<Device> devices;
  std::string absence;
  bool hidden = false;
};

Candidates gpu_candidates() {
  const Registry::Locked registry;
  Family& gpus = registry->family("GPU");
  Candidates candidates;
  for (Device::State& state : gpus.logical()) candidates.devices.emplace_back(state);
  candidates.absence = without_full_stop(gpus.absence());
  candidates.hidden = gpus.is_hidden();
  return candidates;
}

}  // namespace

DeviceChoice choose_default_device(const std::filesystem::path& root, bool announce) {
  const auto use_cpu = [announce](LogLevel level, std::string reason) -> DeviceChoice {
    const Device cpu("cpu");
    if (announce) log_once(level, fmt::format("running on the CPU: {}", reason));
    return {cpu, std::move(reason)};
  };
  if (auto hidden = cards_hidden_by_environment()) return use_cpu(LogLevel::kInfo, std::move(*hidden));
  const Candidates candidates = gpu_candidates();
  if (candidates.hidden) return use_cpu(LogLevel::kInfo, candidates.absence);

  std::vector<std::string> failures;
  for (const Device& gpu : candidates.devices) {
    try {
      gpu.backend();
      for (const std::string& failure : failures) log_once(LogLevel::kWarning, failure);
      return {gpu, "it is the first usable GPU"};
    } catch (const DeviceError& error) {
      failures.emplace_back(without_full_stop(error.what()));
    }
  }

  std::string problem = fmt::format("{}", fmt::join(failures, ". "));
  if (failures.empty()) {
    const auto card = find_nvidia_card(root);
    if (!card) return use_cpu(LogLevel::kInfo, "this machine has no NVIDIA GPU");
    problem = unusable_card(*card, candidates.absence);
  }
  if (allow_soft_placement) return use_cpu(LogLevel::kWarning, problem);
  throw DeviceError(fmt::format(
      R"({}. To run on the CPU instead, ask for it: device=cpu, DeviceScope("cpu") or CUDA_VISIBLE_DEVICES=-1)",
      problem));
}

const DeviceChoice& default_choice(bool announce) {
  // If the choice throws, the next call makes it again.
  static const auto* const choice = new DeviceChoice(choose_default_device("/", announce));
  return *choice;
}

}  // namespace placement

DeviceChoice default_device(bool announce) { return placement::default_choice(announce); }

}  // namespace berth
