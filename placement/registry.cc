#include "placement/registry.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "berth/host/error.h"
#include "placement/nvidia/nvidia_card.h"
#include "placement/platform.h"

namespace berth {
namespace placement {
namespace {

// Returns the first logical device of the card whose UUID begins with `start`, or null. Throws if several cards match.
Device::State* find_by_uuid(Family& family, const std::string& start) {
  Device::State* found = nullptr;
  for (Device::State& state : family.logical()) {
    const std::string& uuid = state.hardware->facts.uuid;
    if (state.part != 0 || strncasecmp(uuid.c_str(), start.c_str(), start.size()) != 0) continue;
    if (found != nullptr) {
      throw InvalidArgument(fmt::format("{} is the start of both {} and {}; give more of the UUID", start,
                                        found->hardware->facts.uuid, uuid));
    }
    found = &state;
  }
  return found;
}

}  // namespace

std::string Hardware::name() const { return fmt::format("/physical_device:{}:{}", type, index); }

std::string Hardware::label() const {
  return facts.smi_index ? fmt::format("{}, nvidia-smi's GPU {}", facts.model, *facts.smi_index) : facts.model;
}

std::string Family::absence() const {
  if (is_hidden()) return fmt::format("set_visible_devices() hid every {}", type_);
  // CUDA cannot tell a missing kernel module from a container that was given no card.
  return type_ == "GPU" ? machine_obstacle().value_or(discovery_error_) : discovery_error_;
}

std::optional<std::string> Family::environment_warning() {
  if (type_ != "GPU") return std::nullopt;
  std::vector<std::optional<int>> smi_indices;
  for (const Hardware& card : hardware()) smi_indices.push_back(card.facts.smi_index);
  return visible_devices_surprise(smi_indices);
}

void Family::set_platform(std::unique_ptr<kernels::Platform> platform) {
  if (!needs_loading()) {
    throw InvalidArgument(fmt::format("register_platform: the device type {} already has a platform", type_));
  }
  platform_ = std::move(platform);
}

std::deque<Hardware>& Family::hardware() {
  if (discovered_) return hardware_;
  try {
    if (platform_ == nullptr) platform_ = loader_();
    for (kernels::PhysicalDevice& facts : platform_->discover()) {
      const int index = static_cast<int>(hardware_.size());
      hardware_.push_back({.type = type_, .index = index, .facts = std::move(facts), .settings = settings_});
    }
  } catch (const DeviceError& error) {
    discovery_error_ = error.what();
  }
  discovered_ = true;
  return hardware_;
}

std::vector<int> Family::visible() {
  if (visible_) return *visible_;
  std::vector<int> all(hardware().size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::deque<Device::State>& Family::logical() {
  if (laid_out_) return logical_;
  std::random_device entropy;
  for (const int physical : visible()) {
    Hardware& one = hardware()[physical];
    for (size_t part = 0; part < one.parts.size(); ++part) {
      Device::State& state = logical_.emplace_back();
      state.index = static_cast<int>(logical_.size()) - 1;
      state.name = canonical_name(type_, state.index);
      state.hardware = &one;
      state.part = part;
      state.incarnation = std::uniform_int_distribution<uint64_t>(1)(entropy);
    }
  }
  laid_out_ = true;
  return logical_;
}

kernels::Backend& Family::open(Hardware& hardware) {
  if (hardware.backend != nullptr) return *hardware.backend;
  // Hold the lease in a local, so that it is released if opening the card throws.
  std::optional<GpuLease> claim = std::exchange(hardware.claim, std::nullopt);
  if (!claim) claim = GpuLease::take_any(hardware.facts.uuid);
  hardware.backend = platform_->open(hardware.index);
  hardware.claim = std::move(claim);
  return *hardware.backend;
}

Registry::Registry() {
  families_.emplace_back("CPU", cpu_settings, &kernels::load_cpu_platform);
  families_.emplace_back("GPU", accelerator_settings, &kernels::load_cuda_platform);
}

Registry::Locked::Locked()
    : registry_([]() -> Registry& {
        static auto* const registry = new Registry;
        return *registry;
      }()),
      lock_(registry_.mutex_) {}

Family& Registry::family(std::string_view type) {
  const std::string wanted = canonical_type(type);
  std::vector<std::string_view> known;
  for (Family& candidate : families_) {
    if (candidate.type() == wanted) return candidate;
    known.emplace_back(candidate.type());
  }
  throw InvalidArgument(fmt::format(R"(unknown device type "{}"; the types are {})", type, fmt::join(known, ", ")));
}

std::vector<Family*> Registry::families(std::string_view type) {
  if (!type.empty()) return {&family(type)};
  std::vector<Family*> all;
  all.reserve(families_.size());
  for (Family& one : families_) all.push_back(&one);
  return all;
}

void Registry::add(std::unique_ptr<kernels::Platform> platform) {
  const std::string type = platform->type();
  if (!is_valid_type(type) || canonical_type(type) != type) {
    throw InvalidArgument(fmt::format(
        R"(register_platform: "{}" cannot be a device type; expected capitals, digits and underscores, such as "GPU")",
        type));
  }
  const auto found =
      std::find_if(families_.begin(), families_.end(), [&](const Family& one) { return one.type() == type; });
  Family& target = found != families_.end() ? *found : families_.emplace_back(type, accelerator_settings, nullptr);
  target.set_platform(std::move(platform));
}

Device::State& Registry::find(const DeviceName& name) {
  Family& wanted = family(name.type);
  const size_t count = wanted.logical().size();
  const int index = name.index.value_or(0);
  if (name.uuid.empty() && static_cast<size_t>(index) < count) return wanted.logical()[index];
  if (Device::State* found = name.uuid.empty() ? nullptr : find_by_uuid(wanted, name.uuid)) return *found;

  std::vector<std::string_view> present;
  for (Family& one : families_) {
    // Do not load CUDA only to list its devices in an error about another type of device.
    if (one.type() == "GPU" && one.needs_loading()) continue;
    for (const Device::State& state : one.logical()) present.emplace_back(state.name);
  }
  if (present.empty()) present.emplace_back("none");
  const std::string why = count == 0          ? wanted.absence()
                          : name.uuid.empty() ? fmt::format("the last {} is number {}", wanted.type(), count - 1)
                                              : "no visible GPU has that UUID";
  throw DeviceError(fmt::format("{} is not available: {}. Devices here: {}",
                                name.uuid.empty() ? canonical_name(wanted.type(), index) : name.uuid,
                                without_full_stop(why), fmt::join(present, ", ")));
}

Device::State& Registry::add_unlisted(const Device::State& like, std::string name,
                                      std::unique_ptr<kernels::Backend> backend) {
  auto allocator = std::make_unique<Allocator>(backend->create_memory_source(), AllocatorOptions{.name = name});
  Device::State& state = unlisted_.emplace_back();
  state.name = std::move(name);
  state.index = like.index;
  state.hardware = &unlisted_hardware_.emplace_back(
      Hardware{.type = like.hardware->type, .facts = like.hardware->facts, .backend = std::move(backend)});
  state.backend = state.hardware->backend.get();
  state.allocator = allocator.release();
  return state;
}

std::string_view without_full_stop(std::string_view text) {
  return text.ends_with('.') ? text.substr(0, text.size() - 1) : text;
}

}  // namespace placement

void register_platform(std::unique_ptr<kernels::Platform> platform) {
  if (platform == nullptr) throw InvalidArgument("register_platform: the platform is null");
  placement::Registry::Locked()->add(std::move(platform));
}

}  // namespace berth
