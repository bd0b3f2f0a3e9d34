#include "berth/train/checkpoint.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/reduction.h"
#include "berth/host/error.h"
#include "berth/placement/scope.h"
#include "berth/train/data_parallel.h"
#include "runtime/launch.h"
#include "train/io/safetensors_reader.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersionKey = "berth_checkpoint_version";
constexpr std::string_view kVersion = "2";
constexpr std::string_view kFirstVersion = "1";
constexpr const char* kBackups = "checkpoint/backup/";
constexpr const char* kChoicesKey = "berth_kernel_choices";
constexpr Role kGroups[] = {Role::kWeight, Role::kNormScale, Role::kBias};

std::string rates_name(size_t optimizer) { return fmt::format("checkpoint/{}/rates", optimizer); }

// Each group's rate, and then the momentum.
Tensor rates_of(const optim::Optimizer& optimizer, const Device& device) {
  std::vector<float> rates;
  for (const Role role : kGroups) rates.push_back(static_cast<float>(optimizer.lr(role)));
  rates.push_back(static_cast<float>(optimizer.momentum()));
  const DeviceScope on(device);
  return constant(rates, {std::ssize(rates)});
}

// Views of the live state, but for a copy of the rates, under the names that they have in a file.
StateDict gather(const Module& model, const Optimizers& optimizers) {
  StateDict state;
  for (const Parameter& parameter : model.parameters()) {
    state[parameter.name] = parameter.as_stored(parameter.value);
    if (parameter.backup.defined()) state[kBackups + parameter.name] = parameter.as_stored(parameter.backup);
  }
  for (size_t i = 0; i < optimizers.size(); ++i) {
    if (optimizers[i].get().averages_are_swapped_in()) {
      throw InvalidArgument("checkpoint: the model holds the moving averages; call swap_average() again first");
    }
    const StateDict own = optimizers[i].get().state_dict();
    state[rates_name(i)] = rates_of(optimizers[i], own.begin()->second.device());
    for (const auto& [name, tensor] : own) {
      constexpr std::string_view kAverage = "average/";
      const auto live = name.starts_with(kAverage) ? state.find(name.substr(kAverage.size())) : state.end();
      if (live != state.end() && state.emplace("checkpoint/live/" + live->first, live->second).second) {
        live->second = tensor;
      } else {
        state[fmt::format("checkpoint/{}/{}", i, name)] = tensor;
      }
    }
  }
  return state;
}

// Version 1 kept each statistic as of the last step, with its next values as "pending" and "staged". It had no
// "reached" or "steps" for each parameter, as all moved in every step.
class FirstVersion {
 public:
  // Changes `state` to the tensors that such a file has.
  FirstVersion(const Module& model, const Optimizers& optimizers, StateDict& state)
      : parameters_(model.parameters()), optimizers_(optimizers), state_(state) {
    for (const Parameter& parameter : parameters_) {
      const auto backup = state.extract(kBackups + parameter.name);
      if (!backup) continue;
      const DeviceScope on(parameter.value.device());
      for (const char* kind : {kPending, "checkpoint/staged/"})
        state[kind + parameter.name] = empty(backup.mapped().shape());
    }
    for (size_t i = 0; i < optimizers.size(); ++i) {
      std::erase_if(state, [i](const auto& entry) {
        return entry.first.starts_with(fmt::format("checkpoint/{}/reached/", i)) ||
               entry.first.starts_with(fmt::format("checkpoint/{}/steps/", i));
      });
    }
  }

  // Derives the rest, once those have been loaded.
  void migrate() const {
    const NoGradScope no_grad;
    for (const Parameter& parameter : parameters_) {
      if (!parameter.backup.defined()) continue;
      const DeviceScope on(parameter.value.device());
      const Tensor value = parameter.as_stored(parameter.value);
      const Tensor& pending = state_.at(kPending + parameter.name);
      parameter.as_stored(parameter.backup).copy_from(where(pending == value, kNoBackup, value));
      value.copy_from(pending);
    }
    for (const optim::Optimizer& optimizer : optimizers_) {
      const StateDict own = optimizer.state_dict();
      const int32_t steps = optimizer.state().steps;
      for (const auto& [name, tensor] : own) {
        const DeviceScope on(tensor.device());
        if (name.starts_with("steps/")) tensor.fill(steps);
        if (name.starts_with("reached/"))
          tensor.copy_from(sum(own.at("gradient" + name.substr(name.find('/'))) != 0) > 0);
      }
    }
  }

 private:
  static constexpr const char* kPending = "checkpoint/pending/";

  std::vector<Parameter> parameters_;
  const Optimizers& optimizers_;
  const StateDict& state_;
};

std::vector<Device> devices_of(const StateDict& state) {
  std::vector<Device> devices;
  for (const auto& [name, tensor] : state) devices.push_back(tensor.device());
  return devices;
}

Metadata callers_metadata(const fs::path& path, const SafetensorsReader& file) {
  Metadata metadata = file.metadata();
  metadata.erase(kChoicesKey);
  const auto version = metadata.extract(kVersionKey);
  if (!version) throw FileError(fmt::format("{}: holds only weights, and is not a checkpoint", path.string()));
  if (version.mapped() != kVersion && version.mapped() != kFirstVersion) {
    throw FileError(
        fmt::format("{}: is a checkpoint of version {}, and this Berth reads up to version {}; upgrade Berth",
                    path.string(), version.mapped(), kVersion));
  }
  if (!file.checksummed()) throw FileError(fmt::format("{}: is damaged: it has lost its checksum", path.string()));
  return metadata;
}

void require_fit(const fs::path& path, const SafetensorsReader& file, StateDict wanted) {
  const auto misfit = [&path](const std::string& cause) {
    return FileError(fmt::format("{}: was saved from another model or optimizer: {}", path.string(), cause));
  };
  for (const SafetensorsReader::Entry& entry : file.entries()) {
    const auto live = wanted.extract(entry.name);
    if (!live || !entry.dtype) throw misfit(fmt::format("it has {}, which these lack", entry.name));
    if (Shape(entry.shape) == live.mapped().shape()) continue;
    throw misfit(fmt::format("{} has shape {}, expected {}", entry.name, to_string(Shape(entry.shape)),
                             to_string(live.mapped().shape())));
  }
  if (!wanted.empty()) throw misfit(fmt::format("it lacks {}", wanted.begin()->first));
}

TensorFile contents(const Module& model, const Optimizers& optimizers, Metadata metadata) {
  metadata.insert_or_assign(kVersionKey, std::string(kVersion));
  StateDict state = gather(model, optimizers);
  std::string choices = runtime::kernel_choices(devices_of(state));
  if (!choices.empty()) metadata.insert_or_assign(kChoicesKey, std::move(choices));
  return {.tensors = std::move(state), .metadata = std::move(metadata)};
}

}  // namespace

void save_checkpoint(const fs::path& path, const Module& model, const Optimizers& optimizers, Metadata metadata) {
  save_safetensors(path, contents(model, optimizers, std::move(metadata)), Checksum::kYes);
}

Snapshot snapshot_checkpoint(const Module& model, const Optimizers& optimizers, Metadata metadata, HostCopy how) {
  Snapshot snapshot = Snapshot::of(contents(model, optimizers, std::move(metadata)), how);
  snapshot.checksum = Checksum::kYes;
  return snapshot;
}

Snapshot weights_in(const Snapshot& checkpoint, Metadata metadata) {
  Snapshot weights{.metadata = std::move(metadata)};
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!name.starts_with("checkpoint/")) weights.tensors.emplace_hint(weights.tensors.end(), name, tensor);
  }
  return weights;
}

Metadata load_checkpoint(const fs::path& path, Module& model, const Optimizers& optimizers) {
  SafetensorsReader file(path);
  Metadata metadata = callers_metadata(path, file);
  StateDict state = gather(model, optimizers);
  std::optional<FirstVersion> first_version;
  if (file.metadata().at(kVersionKey) == kFirstVersion) first_version.emplace(model, optimizers, state);
  require_fit(path, file, state);
  for (const SafetensorsReader::Entry& entry : file.entries()) {
    const Tensor& live = state.at(entry.name);
    const DeviceScope on(live.device());
    live.copy_from(file.read(entry));
  }
  if (first_version) first_version->migrate();
  for (size_t i = 0; i < optimizers.size(); ++i) {
    optimizers[i].get().finish_loading();
    const std::vector<float> rates = state.at(rates_name(i)).to_vector();
    for (size_t group = 0; group < std::size(kGroups); ++group)
      optimizers[i].get().set_lr(kGroups[group], rates[group]);
    optimizers[i].get().set_momentum(rates.back());
  }
  for (const optim::Optimizer& optimizer : optimizers) {
    if (optimizer.parallel() == nullptr) continue;
    optimizer.parallel()->separate_random_states(model.parameters());
    break;
  }
  if (const auto choices = file.metadata().find(kChoicesKey); choices != file.metadata().end()) {
    runtime::use_kernel_choices(devices_of(state), choices->second);
  }
  return metadata;
}

Metadata read_checkpoint_metadata(const fs::path& path) { return callers_metadata(path, SafetensorsReader(path)); }

}  // namespace berth
