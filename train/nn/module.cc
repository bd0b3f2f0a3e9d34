#include "berth/train/module.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/host/error.h"
#include "berth/kernels/options.h"
#include "core/autograd/autograd.h"
#include "train/data/source.h"

namespace berth {
namespace {

// Keeps the weights' numbers apart from those that a data pipeline draws under the same seed, by epoch.
constexpr uint32_t kWeightStream = 0xFFFFFFFF;

thread_local const Module* innermost_call = nullptr;

// What follows `prefix` and its dot, if `path` is that or lies under it. Everything lies under an empty prefix.
std::optional<std::string_view> remainder_within(std::string_view path, std::string_view prefix) {
  if (prefix.empty() || path == prefix) return path.substr(prefix.size());
  if (!path.starts_with(prefix) || path[prefix.size()] != '.') return std::nullopt;
  return path.substr(prefix.size() + 1);
}

void require_no_others(const StateDict& state, const std::vector<Parameter>& parameters) {
  std::set<std::string_view> known;
  for (const Parameter& parameter : parameters) known.insert(parameter.name);
  for (const auto& [name, tensor] : state) {
    if (known.contains(name) || name.starts_with("checkpoint/") || name.ends_with("num_batches_tracked")) continue;
    throw InvalidArgument(fmt::format(
        "load_state_dict: got {}, which the model lacks. Erase it, or load with strict = false to ignore it", name));
  }
}

}  // namespace

Tensor Parameter::as_stored(const Tensor& tensor) const {
  return file_axes.rank() == 0 ? tensor.detach() : permute(tensor.detach(), file_axes);
}

Module::Call::Call(const Module& module) : label_(module.path_), caller_(innermost_call) {
  if (caller_ != nullptr && module.parent_ == nullptr && !module.is_claimed_ && &caller_->root() != &module) {
    if (const std::vector<Parameter> own = module.list_parameters(); !own.empty()) {
      throw InvalidArgument(fmt::format(
          "{} calls a layer that is not part of it, and whose {} would be neither trained, saved nor switched to "
          "evaluation. Make the layer with add<>(), or call set_training() on it if it is a model of its own",
          caller_->path_.empty() ? "the model" : caller_->path_, own[0].name));
    }
  }
  innermost_call = &module;
}

Module::Call::~Call() { innermost_call = caller_; }

const Module& Module::root() const { return parent_ != nullptr ? parent_->root() : *this; }

void Module::claim() const {
  if (root().is_claimed_.exchange(true)) return;
  for (const Parameter& parameter : root().list_parameters()) {
    if (Node* leaf = leaf_of(parameter.value)) leaf->is_unclaimed = false;
  }
}

std::vector<Parameter> Module::parameters() const {
  claim();
  return list_parameters();
}

std::vector<Parameter> Module::list_parameters() const {
  std::vector<Parameter> all = parameters_;
  for (const auto& [name, child] : children_) {
    for (Parameter& parameter : child->list_parameters()) {
      parameter.name = fmt::format("{}.{}", name, parameter.name);
      all.push_back(std::move(parameter));
    }
  }
  return all;
}

void Module::set_training(bool training) {
  claim();
  set_mode(training);
}

void Module::set_mode(bool training) {
  training_ = training && !frozen_;
  for (const auto& child : children_) child.second->set_mode(training_);
}

const Module* Module::find(std::string_view path) const {
  if (path.empty()) return this;
  for (const auto& [name, child] : children_) {
    const auto rest = remainder_within(path, name);
    if (const Module* found = rest ? child->find(*rest) : nullptr) return found;
  }
  return nullptr;
}

bool Module::has(std::string_view path) const {
  const auto is_under = [path](const Parameter& parameter) {
    return remainder_within(parameter.name, path).has_value();
  };
  return find(path) != nullptr || std::ranges::any_of(list_parameters(), is_under);
}

int64_t Module::freeze(std::string_view path) {
  if (!has(path)) {
    const std::vector<Parameter> all = list_parameters();
    throw InvalidArgument(
        fmt::format("freeze: the module has no layer or tensor called \"{}\"{}", path,
                    all.empty() ? "" : fmt::format("; parameters() lists them, from {} on", all[0].name)));
  }
  claim();
  return freeze_under(path);
}

int64_t Module::freeze_under(std::string_view path) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) {
    if (!remainder_within(parameter.name, path)) continue;
    parameter.value.set_requires_grad(false);
    ++count;
  }
  for (const auto& [name, child] : children_) {
    if (remainder_within(name, path)) {
      count += child->freeze_under("");
    } else if (const auto rest = remainder_within(path, name)) {
      count += child->freeze_under(*rest);
    }
  }
  if (path.empty()) {
    frozen_ = true;
    training_ = false;
  }
  return count;
}

void Module::set_requires_grad(bool required) {
  claim();
  for (const Parameter& parameter : parameters_) {
    if (parameter.role <= Role::kBias) parameter.value.set_requires_grad(required);
  }
  if (required && std::exchange(frozen_, false) && parent_ != nullptr) set_mode(parent_->training());
  for (const auto& child : children_) child.second->set_requires_grad(required);
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const Parameter& parameter : list_parameters()) {
    if (parameter.role != Role::kRandomState) state[parameter.name] = parameter.as_stored(parameter.value);
  }
  return state;
}

std::vector<std::string> Module::load_state_dict(const StateDict& state, bool strict) {
  std::vector<std::string> unmatched;
  std::vector<std::pair<Parameter, Tensor>> matched;
  const std::vector<Parameter> all = list_parameters();
  for (const Parameter& parameter : all) {
    if (parameter.role == Role::kRandomState) continue;
    const Shape shape = parameter.as_stored(parameter.value).shape();
    const auto found = state.find(parameter.name);
    if (found != state.end() && found->second.shape() == shape) {
      matched.emplace_back(parameter, found->second);
    } else if (strict) {
      throw InvalidArgument(fmt::format(
          "load_state_dict: {} {}, expected shape {}", parameter.name,
          found == state.end() ? "is missing" : "has shape " + to_string(found->second.shape()), to_string(shape)));
    } else {
      unmatched.push_back(parameter.name);
    }
  }
  if (strict) require_no_others(state, all);
  const NoGradScope no_grad;
  for (const auto& [parameter, source] : matched) {
    parameter.as_stored(parameter.value).copy_from(source);
    if (parameter.backup.defined()) parameter.backup.fill(kNoBackup);
  }
  return unmatched;
}

Parameter Module::add_parameter(const std::string& name, Role role, const Tensor& initial, const Shape& file_axes) {
  for (const Parameter& sibling : parameters_) {
    if (sibling.name == name) throw InvalidArgument(fmt::format("add_parameter: the module already has a {}", name));
  }
  if (role <= Role::kBias && leaf_of(initial) != nullptr) {
    throw InvalidArgument(
        fmt::format("add_parameter: {} would be a copy of a tensor that requires a gradient. Pass its detach() and use "
                    "the result's "
                    "value, or to share a weight, use that tensor without adding it again",
                    name));
  }
  Parameter parameter{
      .name = name, .role = role, .value = zeros(initial.shape(), MemoryUse::kParameters), .file_axes = file_axes};
  parameter.value.copy_from(initial.detach());
  if (role == Role::kStatistic) {
    parameter.backup = zeros(initial.shape(), MemoryUse::kParameters);
    parameter.backup.fill(kNoBackup);
  } else if (role <= Role::kBias) {
    Node& leaf = *leaf_of(parameter.value.set_requires_grad());
    leaf.layer = name;
    initial.impl().undifferentiable = Undifferentiable::kInitialValue;
    leaf.is_unclaimed = !root().is_claimed_;
  }
  return parameters_.emplace_back(std::move(parameter));
}

void Module::adopt(const std::string& name, std::unique_ptr<Module> child) {
  for (const auto& sibling : children_) {
    if (sibling.first == name)
      throw InvalidArgument(fmt::format("add: the module already has a layer called {}", name));
  }
  child->prefix_paths(path_.empty() ? name : path_ + "." + name);
  if (root().is_claimed_) child->claim();
  child->parent_ = this;
  child->set_mode(training_);
  children_.emplace_back(name, std::move(child));
}

void Module::prefix_paths(const std::string& prefix) {
  path_ = path_.empty() ? prefix : prefix + "." + path_;
  for (const auto& child : children_) child.second->prefix_paths(prefix);
}

Random& weight_random() {
  thread_local Random random(0, kWeightStream);
  return random;
}

void seed_weights(uint64_t seed) {
  weight_random() = Random(seed, kWeightStream);
  PipelineSource::forget_destroyed();
}

}  // namespace berth
