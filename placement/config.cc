#include "berth/placement/config.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/error.h"
#include "kernels/tuning.h"
#include "placement/memory_budget.h"
#include "placement/placement_log.h"
#include "placement/registry.h"
#include "placement/switches.h"

namespace berth {
namespace {

using placement::Hardware;
using placement::MemorySettings;
using placement::Registry;

// The memory fields of a CpuOptions or GpuOptions, and the settings that they apply to.
struct MemoryChange {
  MemorySettings& settings;
  std::string_view fraction_name;
  std::optional<double> fraction;
  std::optional<size_t> limit;
  std::optional<bool> allow_growth;
};

std::vector<Hardware*> covered_hardware(const Registry::Locked& registry, const MemoryChange& change) {
  std::vector<Hardware*> covered;
  for (placement::Family* family : registry->families()) {
    for (Hardware& hardware : family->hardware_so_far()) {
      if (hardware.settings == &change.settings) covered.push_back(&hardware);
    }
  }
  return covered;
}

template <class T>
void require_unchanged(std::string_view option, std::optional<T> was, std::optional<T> asked, const Hardware& user) {
  if (!asked || asked == was) return;
  throw InvalidArgument(
      fmt::format("configure: {} cannot change from {} to {}: {} is already in use. Configure it first", option,
                  was ? fmt::format("{}", *was) : "unset", *asked, user.name()));
}

void check_ranges(const MemoryChange& change) {
  if (change.fraction && !(*change.fraction > 0 && *change.fraction <= 1)) {
    throw InvalidArgument(
        fmt::format("configure: {} is {}; expected a share in (0, 1]", change.fraction_name, *change.fraction));
  }
  if (change.limit) placement::require_limit_in_bytes("configure", *change.limit);
}

void check(const Registry::Locked& registry, const MemoryChange& change) {
  check_ranges(change);
  for (const Hardware* hardware : covered_hardware(registry, change)) {
    if (!hardware->in_use) continue;
    require_unchanged(change.fraction_name, change.settings.fraction, change.fraction, *hardware);
    require_unchanged("memory_limit", change.settings.limit, change.limit, *hardware);
    require_unchanged("allow_growth", std::optional(hardware->wants_growth()), change.allow_growth, *hardware);
  }
}

void apply(const Registry::Locked& registry, const MemoryChange& change) {
  if (change.fraction) change.settings.fraction = change.fraction;
  if (change.limit) change.settings.limit = change.limit;
  if (change.allow_growth) {
    change.settings.allow_growth = *change.allow_growth;
    for (Hardware* hardware : covered_hardware(registry, change)) hardware->allow_growth.reset();
  }
}

}  // namespace

void configure(const Config& config) {
  const Registry::Locked registry;
  const CpuOptions& cpu = config.cpu_options;
  const GpuOptions& gpu = config.gpu_options;
  const MemoryChange changes[] = {
      {registry->cpu_settings, "memory_fraction", cpu.memory_fraction, cpu.memory_limit, cpu.allow_growth},
      {registry->accelerator_settings, "per_process_gpu_memory_fraction", gpu.per_process_gpu_memory_fraction,
       gpu.memory_limit, gpu.allow_growth}};
  for (const MemoryChange& change : changes) check(registry, change);
  for (const MemoryChange& change : changes) apply(registry, change);
  if (gpu.deterministic) kernels::set_deterministic(*gpu.deterministic);
  if (gpu.allow_tf32) kernels::set_allow_tf32(*gpu.allow_tf32);
  if (gpu.tune) kernels::set_tuning(gpu.tune);
  if (config.allow_soft_placement) placement::allow_soft_placement = *config.allow_soft_placement;
  if (config.log_device_placement) placement::set_text_log(*config.log_device_placement);
}

void change_memory_limit(std::string_view type, std::optional<double> fraction, std::optional<size_t> limit) {
  std::vector<std::pair<Allocator*, size_t>> new_limits;
  {
    const Registry::Locked registry;
    placement::Family& family = registry->family(type);
    MemorySettings& settings = family.type() == "CPU" ? registry->cpu_settings : registry->accelerator_settings;
    check_ranges({settings, "memory_fraction", fraction, limit});
    if (settings.fraction == fraction && settings.limit == limit) return;
    MemorySettings changed = settings;
    changed.fraction = fraction;
    changed.limit = limit;
    for (const Hardware* hardware : covered_hardware(registry, {settings})) {
      if (!hardware->in_use) continue;
      if (hardware->is_split()) {
        throw InvalidArgument(
            fmt::format("the memory limit cannot change: {} is in use as logical devices", hardware->name()));
      }
      const Device::State& state =
          *std::ranges::find(registry->family(hardware->type).logical(), hardware, &Device::State::hardware);
      const size_t budget = placement::process_budget(changed, hardware->facts.total_memory);
      const AllocatorStats stats = state.allocator.load()->stats();
      if (stats.in_use + stats.outside >= budget) {
        throw InvalidArgument(fmt::format("the memory limit cannot drop to {}: this process holds {} on {}",
                                          format_bytes(budget), format_bytes(stats.in_use + stats.outside),
                                          state.name));
      }
      new_limits.emplace_back(state.allocator, budget);
    }
    settings.fraction = fraction;
    settings.limit = limit;
  }
  // Giving pages back waits for the device, so the registry is not locked.
  for (const auto& [allocator, bytes] : new_limits) allocator->set_limit(bytes);
}

bool has_memory_limit(std::string_view type) {
  const Registry::Locked registry;
  const MemorySettings& settings =
      registry->family(type).type() == "CPU" ? registry->cpu_settings : registry->accelerator_settings;
  return settings.fraction || settings.limit;
}

RunLength::RunLength(int64_t steps) : was_long_(kernels::exchange_long_run(steps >= kStepsThatRepayTuning)) {}
RunLength::~RunLength() { kernels::exchange_long_run(was_long_); }

}  // namespace berth
