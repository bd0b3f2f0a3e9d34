#include "placement/memory_budget.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/error.h"
#include "berth/host/log.h"
#include "host/environment.h"
#include "host/memory_charge.h"

namespace berth::placement {
namespace {

// The source of a logical device. The allocator holds its lock in these calls, so they wait for no other thread.
class DeviceSource : public MemorySource {
 public:
  DeviceSource(std::unique_ptr<MemorySource> whole, const Device::State& state)
      : whole_(std::move(whole)), state_(state) {}

  size_t capacity() const override { return whole_->capacity(); }
  Paging paging() const override { return whole_->paging(); }
  bool is_host_memory() const override { return whole_->is_host_memory(); }
  void* reserve(size_t bytes) override { return whole_->reserve(bytes); }
  void unreserve(void* address, size_t bytes) noexcept override { whole_->unreserve(address, bytes); }
  void* map(void* address, size_t bytes) override { return whole_->map(address, bytes); }
  void unmap(void* address, size_t bytes) noexcept override { whole_->unmap(address, bytes); }
  std::unique_ptr<Fence> fence(Stream stream) override {
    state_.issue_held(/*may_wait=*/false);
    return whole_->fence(stream);
  }
  void synchronize() override {
    state_.issue_held(/*may_wait=*/false);
    whole_->synchronize();
  }
  // The context and the other pools of a split device do not count against the limit of one part.
  size_t outside_bytes() override {
    if (state_.hardware->is_split()) return 0;
    return whole_->outside_bytes() + (state_.hardware->type == "CPU" ? MemoryCharge::total() : 0);
  }
  Occupancy occupancy() override { return whole_->occupancy(); }

 private:
  std::unique_ptr<MemorySource> whole_;
  const Device::State& state_;
};

// Mapping all of the host's memory would starve the rest of the process, and every other one.
bool must_grow(const Hardware& hardware) {
  if (hardware.type != "CPU" || hardware.settings->fraction || hardware.settings->limit) return false;
  return std::any_of(hardware.parts.begin(), hardware.parts.end(), [](const auto& part) { return !part.memory_limit; });
}

}  // namespace

size_t process_budget(const Hardware& hardware) {
  return process_budget(*hardware.settings, hardware.facts.total_memory);
}

size_t process_budget(const MemorySettings& settings, size_t total) {
  if (!settings.fraction && !settings.limit) return total / settings.sharers;
  const auto share = static_cast<size_t>(settings.fraction.value_or(1) * static_cast<double>(total));
  return std::min(share, settings.limit.value_or(total));
}

void require_limit_in_bytes(std::string_view caller, size_t limit) {
  if (limit >= size_t{1} << 20) return;
  throw InvalidArgument(fmt::format(
      "{}: memory_limit is {} bytes, expected at least 1 MiB. Berth counts bytes where TensorFlow counts MB{}", caller,
      limit, limit == 0 ? "" : fmt::format(": for {} MiB, give {}", limit, limit << 20)));
}

size_t memory_limit(const Device::State& state) {
  const Hardware& hardware = *state.hardware;
  if (!hardware.is_split()) return process_budget(hardware);
  if (const auto own = hardware.parts[state.part].memory_limit) return *own;
  size_t taken = hardware.overhead;
  size_t sharers = 0;
  for (const LogicalDeviceConfiguration& part : hardware.parts) {
    taken += part.memory_limit.value_or(0);
    sharers += part.memory_limit ? 0 : 1;
  }
  const size_t budget = process_budget(hardware);
  return (budget - std::min(budget, taken)) / sharers;
}

bool allows_growth(const Hardware& hardware) {
  const auto variable = first_variable({"BERTH_ALLOW_GROWTH", "TF_FORCE_GPU_ALLOW_GROWTH"});
  if (!variable || must_grow(hardware)) return hardware.wants_growth();
  if (variable->value != "true" && variable->value != "false") {
    const std::string problem = fmt::format("{}={}: expected true or false", variable->name, variable->value);
    if (variable->name.starts_with("BERTH")) throw InvalidArgument(problem);
    // TensorFlow only complains, so such a value may have stood in a profile for years.
    log_once(LogLevel::kWarning, problem + ", so it is ignored");
    return hardware.wants_growth();
  }
  const bool allowed = variable->value == "true";
  if (allowed != hardware.wants_growth()) {
    log_once(LogLevel::kWarning,
             fmt::format("{}={} overrides allow_growth={}", variable->name, allowed, hardware.wants_growth()));
  }
  return allowed;
}

std::unique_ptr<Allocator> create_allocator(const Device::State& state) {
  Hardware& hardware = *state.hardware;
  std::unique_ptr<MemorySource> source = hardware.backend->create_memory_source();
  if (!hardware.in_use) hardware.overhead = source->outside_bytes();
  source = std::make_unique<DeviceSource>(std::move(source), state);

  const size_t budget = process_budget(hardware);
  size_t promised = 0;
  for (const LogicalDeviceConfiguration& part : hardware.parts) promised += part.memory_limit.value_or(0);
  const size_t limit = memory_limit(state);
  if (hardware.overhead >= budget || hardware.overhead + promised > budget || limit == 0) {
    throw InvalidArgument(fmt::format(
        "{} does not fit in the {} that this process may use on {}: the context and libraries take {}{}. Raise the "
        "memory fraction or limit",
        state.name, format_bytes(budget), hardware.name(), format_bytes(hardware.overhead),
        promised == 0 ? "" : fmt::format(", and the logical devices' limits {}", format_bytes(promised))));
  }
  if (hardware.settings->limit > hardware.facts.total_memory) {
    log_once(LogLevel::kWarning,
             fmt::format("memory_limit is {}, but {} has only {}", format_bytes(*hardware.settings->limit),
                         hardware.name(), format_bytes(hardware.facts.total_memory)));
  }
  const bool allow_growth = allows_growth(hardware);
  if (!allow_growth && must_grow(hardware)) {
    throw InvalidArgument(fmt::format(
        "allow_growth=false on {} needs a memory limit or fraction: it would take all of this machine's memory",
        state.name));
  }

  auto allocator = std::make_unique<Allocator>(
      std::move(source), AllocatorOptions{.name = state.name, .limit = limit, .allow_growth = allow_growth});
  hardware.in_use = true;
  return allocator;
}

}  // namespace berth::placement
