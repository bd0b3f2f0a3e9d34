#include "berth/train/optimizer.h"

#include <fmt/core.h>

#include <cmath>
#include <cstddef>
#include <ranges>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/precision.h"
#include "berth/placement/scope.h"
#include "berth/train/data_parallel.h"
#include "core/ops/muon.h"
#include "core/tensor/relocation.h"
#include "core/tensor/tensor_impl.h"
#include "host/divide_up.h"
#include "train/optim/settings.h"

namespace berth::optim {
namespace {

constexpr Role kTrained[] = {Role::kWeight, Role::kNormScale, Role::kBias};

size_t group_of(Role role) {
  if (role > Role::kBias) throw InvalidArgument("optimizer: statistics and constants have no learning rate");
  return static_cast<size_t>(role);
}

// The part of a flat buffer that belongs to `like`.
Tensor part(const Tensor& flat, int64_t first_row, const Tensor& like) {
  const int64_t begin = first_row * kFlatRow;
  return reshape(slice(reshape(flat, {flat.numel()}), 0, begin, begin + like.numel()), like.shape());
}

// Internal, so that it stays behind when a later optimizer moves a parameter out of it.
Tensor flat_zeros(int64_t rows, MemoryUse use) { return internal_view(zeros({rows, kFlatRow}, use)); }

bool lies_at(const Tensor& x, const Tensor& flat, int64_t first_row) {
  return x.defined() && x.impl().storage == flat.impl().storage && x.impl().offset == first_row * kFlatRow;
}

// Not if an earlier optimizer only gave it zeros.
bool has_gradient(const Tensor& parameter) {
  const Tensor gradient = parameter.grad();
  if (!gradient.defined() || gradient.numel() == 0) return false;
  const std::unique_ptr<WrittenParts>& parts = gradient.impl().storage->written_parts();
  return !parts || parts->written[parts->part_at(footprint(gradient).begin)];
}

const Device& only_device(const std::vector<Parameter>& parameters) {
  if (parameters.empty()) {
    throw InvalidArgument("optimizer: got no parameters; a module has those of the layers that it made with add<>()");
  }
  const Parameter& first = parameters[0];
  for (const Parameter& other : parameters) {
    if (other.value.device() == first.value.device()) continue;
    throw InvalidArgument(fmt::format("optimizer: {} is on {} and {} on {}; use one optimizer for each device",
                                      first.name, first.value.device().name(), other.name,
                                      other.value.device().name()));
  }
  return first.value.device();
}

void require_movable_gradients(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    const Tensor gradient = parameter.value.requires_grad() ? parameter.value.grad() : Tensor();
    if (!gradient.defined() || !gradient.impl().storage->is_address_taken()) continue;
    throw InvalidArgument(
        fmt::format("optimizer: it has to move the gradient of {}, but other code has an address in that memory. Make "
                    "the optimizer before taking a gradient's address, or read gradients with to_vector()",
                    parameter.name));
  }
}

// Writes what an update function left in `result` to its place in a flat buffer.
void keep(const Tensor& result, const Tensor& place, const std::string& name) {
  if (!result.defined() || result.shape() != place.shape()) {
    throw InvalidArgument(fmt::format("step: for {}, the update function gave {}, expected shape {}", name,
                                      result.defined() ? to_string(result) : "an undefined tensor", place.shape()));
  }
  if (&result.impl() != &place.impl()) place.copy_from(result);
}

}  // namespace

Optimizer::Optimizer(const std::vector<Parameter>& parameters, UpdateRule rule, const GroupSettings& group,
                     UpdateSettings settings, const StepOptions& step, const std::vector<ParameterGroup>& groups)
    : rule_(rule), settings_(settings) {
  for (const Role role : kTrained) {
    settings_.groups[group_of(role)] = {group.lr, group.momentum, role == Role::kWeight ? group.weight_decay : 0};
  }
  settings_.max_gradient_norm = checked("max_gradient_norm", step.max_gradient_norm);
  settings_.ema_decay = checked("ema_decay", step.ema_decay, 1);
  settings_.ema_ramp = checked("ema_ramp", step.ema_ramp);
  settings_.adapt_loss_scale = step.loss_scaling;
  const DeviceScope on(only_device(parameters));
  for (const ParameterGroup& each : groups) require_paths("a group", each.paths, parameters);
  require_movable_gradients(parameters);

  for (const Parameter& parameter : parameters) entries_.push_back({parameter});
  std::map<const TensorImpl*, const Entry*> placed;  // A tensor that is listed twice gets one place.
  WrittenParts gradients;
  std::vector<int32_t> owners;
  const auto lay_out = [&](Role role, int64_t row) {
    for (Entry& entry : entries_) {
      const Tensor& value = entry.parameter.value;
      if (entry.parameter.role != role || (role != Role::kStatistic && !value.requires_grad())) continue;
      if (const auto [first, is_new] = placed.try_emplace(&value.impl(), &entry); !is_new) {
        entry.first_row = first->second->first_row;
        entry.number = first->second->number;
        continue;
      }
      entry.first_row = row;
      row += divide_up(value.numel(), int64_t{kFlatRow});
      if (role == Role::kStatistic) continue;
      entry.number = std::ssize(gradients.ends);
      owners.resize(row, static_cast<int32_t>(entry.number));
      gradients.ends.push_back(row * kFlatRow * int64_t{sizeof(float)});
      gradients.written.push_back(has_gradient(value));
    }
    return row;
  };
  int64_t rows = 0;
  for (const Role role : kTrained) parameters_.group_ends[group_of(role)] = rows = lay_out(role, rows);
  if (rows == 0) throw InvalidArgument("optimizer: none of the parameters requires a gradient");
  parameters_.group_ends.back() = rows;
  const int64_t statistic_rows = lay_out(Role::kStatistic, 0);
  const int64_t count = std::ssize(gradients.ends);

  const bool averages = step.ema_decay > 0;
  parameters_.values = flat_zeros(rows, MemoryUse::kParameters);
  gradient_memory_ = flat_zeros(rows + divide_up(count, int64_t{kFlatRow}), MemoryUse::kGradients);
  parameters_.gradients = slice(gradient_memory_, 0, 0, rows);
  if (rule != UpdateRule::kCustom) parameters_.first_moments = flat_zeros(rows, MemoryUse::kOptimizer);
  if (is_adam(rule) || rule == UpdateRule::kRmsProp)
    parameters_.second_moments = flat_zeros(rows, MemoryUse::kOptimizer);
  if (averages) parameters_.average = flat_zeros(rows, MemoryUse::kOptimizer);
  parameters_.owners = from_bytes(std::as_bytes(std::span(owners)), {rows}, DType::kInt32);
  parameters_.reached = view(gradient_memory_, {count}, {1}, rows * kFlatRow);
  parameters_.steps = zeros({count}, DType::kInt32);
  statistics_ = {flat_zeros(statistic_rows, MemoryUse::kParameters), flat_zeros(statistic_rows, MemoryUse::kParameters),
                 averages ? flat_zeros(statistic_rows, MemoryUse::kOptimizer) : Tensor()};
  statistics_.backups.fill(kNoBackup);
  settings_on_device_ = make_update_settings();
  state_ = make_update_state({.loss_scale = step.loss_scaling ? 65536.0F : 1.0F});
  set_groups(groups, group.weight_decay);

  for (const Entry& entry : entries_) {
    if (entry.first_row >= 0 && placed.at(&entry.parameter.value.impl()) == &entry) move_into_flat_buffers(entry);
  }
  gradient_memory_.impl().storage->written_parts() = std::make_unique<WrittenParts>(std::move(gradients));
  if (averages) {
    parameters_.average.copy_from(parameters_.values);
    statistics_.average.copy_from(statistics_.values);
  }
}

void Optimizer::move_into_flat_buffers(const Entry& entry) {
  const auto& [parameter, row, number] = entry;
  const Tensor& value = parameter.value;
  const bool is_statistic = parameter.role == Role::kStatistic;
  const Tensor place = part(is_statistic ? statistics_.values : parameters_.values, row, value);
  const Op op("optimizer", value.device());
  if (const Storage& storage = *value.impl().storage; storage.is_address_taken() && !storage.is_borrowed()) {
    op.require(std::ranges::none_of(mirrored_, [&](const auto& other) { return overlap(other.first, value); }),
               "{} shares its memory with another parameter", parameter.name);
    place.copy_from(mirrored_.emplace_back(value.detach(), place).first);
  } else {
    value.relocate(place);
  }
  if (!is_statistic) {
    move_gradient(op, value, part(parameters_.gradients, row, value));
  } else if (parameter.backup.defined()) {
    parameter.backup.relocate(part(statistics_.backups, row, value));
  }
}

void Optimizer::read_mirrored() const {
  for (const auto& [own, place] : mirrored_) place.copy_from(own);
}

void Optimizer::write_mirrored() const {
  for (const auto& [own, place] : mirrored_) own.copy_from(place);
}

void Optimizer::set_groups(const std::vector<ParameterGroup>& groups, float weight_decay) {
  if (groups.empty()) return;
  std::map<std::string, size_t> group_by_path;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (groups[i].paths.empty()) throw InvalidArgument(fmt::format("optimizer: group {} has no paths", i));
    for (const std::string& path : groups[i].paths) {
      if (group_by_path.try_emplace(path, i).first->second == i) continue;
      throw InvalidArgument(fmt::format("optimizer: two groups have the path \"{}\"", path));
    }
  }
  const int64_t count = parameters_.reached.numel();
  std::vector<float> factors(count, 1);
  std::vector<float> decays(count, -1);
  std::vector<bool> is_grouped(count);  // A tensor that is listed twice joins the first group that has it.
  group_members_.resize(groups.size());
  for (const Entry& entry : entries_) {
    // In reverse order, a path comes before the shorter ones that it starts with.
    const auto found = std::find_if(group_by_path.rbegin(), group_by_path.rend(),
                                    [&](const auto& each) { return is_under(entry.parameter, each.first); });
    if (entry.number < 0 || found == group_by_path.rend() || is_grouped[entry.number]) continue;
    const ParameterGroup& group = groups[found->second];
    const float decay = checked("a group's weight_decay", group.weight_decay.value_or(weight_decay));
    factors[entry.number] = checked("lr_factor", group.lr_factor);
    decays[entry.number] = entry.parameter.role == Role::kWeight || group.decays_biases_and_norms ? decay : 0;
    is_grouped[entry.number] = true;
    group_members_[found->second].push_back(entry.number);
  }
  parameters_.lr_factors = constant(factors, {count});
  parameters_.weight_decays = constant(decays, {count});
}

void Optimizer::add_muon(const std::function<std::optional<double>(const Parameter&)>& scale) {
  const DeviceScope on(state_.device());
  std::map<int64_t, MuonPlan::Weight> matrices;  // By number, as a tensor may be listed twice.
  for (const auto& [parameter, row, number] : entries_) {
    const Tensor& value = parameter.value;
    if (number < 0 || parameter.role != Role::kWeight || value.numel() == 0) continue;
    if (const std::optional<double> factor = scale(parameter)) {
      matrices[number] = {number, row, value.size(0), value.numel() / value.size(0), static_cast<float>(*factor)};
    }
  }
  const auto weights = std::views::values(matrices);
  parameters_.muon = std::make_shared<MuonPlan>(std::vector(weights.begin(), weights.end()), parameters_.steps.numel());
  if (parameters_.second_moments.defined()) return;
  parameters_.second_moments = flat_zeros(parameters_.values.size(0), MemoryUse::kOptimizer);
}

void Optimizer::add_state(const std::vector<std::string>& names) {
  const DeviceScope on(state_.device());
  for (const std::string& name : names) {
    if (name.find('/') != std::string::npos || std::ranges::count(names, name) > 1) {
      throw InvalidArgument(
          fmt::format("optimizer: got the state \"{}\", expected different names with no slash", name));
    }
    state_names_.push_back(name);
    parameters_.more_state.push_back(flat_zeros(parameters_.values.size(0), MemoryUse::kOptimizer));
  }
}

void Optimizer::run_custom(const CustomUpdate& flat) const {
  const DeviceScope on(state_.device());
  const NoGradScope no_grad;
  const MixedPrecisionScope whatever_the_step_uses(DType::kFloat32);
  std::vector<bool> is_done(parameters_.steps.numel());
  for (const Entry& entry : entries_) {
    const Parameter& parameter = entry.parameter;
    if (entry.number < 0 || parameter.value.numel() == 0 || is_done[entry.number]) continue;
    is_done[entry.number] = true;
    // Internal, so that no write has to go through the views of all other parameters.
    const auto own = [&](const Tensor& all) { return part(internal_view(all), entry.first_row, parameter.value); };
    const auto scalar = [&](int index) {
      return view(internal_view(flat.scalars), {}, {}, entry.number * flat.scalars.size(1) + index);
    };
    ParameterUpdate places{parameter, own(flat.values), own(flat.gradients), {},
                           scalar(0), scalar(1),        scalar(2),           scalar(3)};
    for (const Tensor& all : flat.state) places.state.push_back(own(all));
    ParameterUpdate update = places;
    (*custom_)(update);

    // The value is the last entry. A result may be a view of another one's place, which is about to be overwritten.
    update.state.resize(places.state.size());
    update.state.push_back(update.value);
    places.state.push_back(places.value);
    for (size_t i = 0; i < update.state.size(); ++i) {
      Tensor& result = update.state[i];
      if (!result.defined() || &result.impl() == &places.state[i].impl()) continue;
      if (std::ranges::any_of(places.state, [&](const Tensor& place) { return overlap(place, result); }))
        result = result * 1;
    }
    for (size_t i = 0; i < update.state.size(); ++i) keep(update.state[i], places.state[i], parameter.name);
  }
}

std::vector<bool>& Optimizer::written_gradients() const {
  return gradient_memory_.impl().storage->written_parts()->written;
}

void Optimizer::mark_reached() const {
  const std::vector<bool>& written = written_gradients();
  for (auto end = written.begin();;) {
    const auto begin = std::find(end, written.end(), true);
    if (begin == written.end()) return;
    end = std::find(begin, written.end(), false);
    slice(parameters_.reached, 0, begin - written.begin(), end - written.begin()).fill(1);
  }
}

void Optimizer::finish_loading() const { written_gradients().assign(written_gradients().size(), false); }

void Optimizer::zero_grad() const {
  gradient_memory_.fill(0);
  finish_loading();
}

void Optimizer::accumulate() const {
  if (parallel_ != nullptr) parallel_->end_batch(/*updates=*/false);
}

void Optimizer::discard() const {
  zero_grad();
  read_mirrored();
  restore_statistics(statistics_);
  write_mirrored();
}

void Optimizer::require_own_parameters() const {
  for (const auto& [parameter, row, number] : entries_) {
    const Tensor& value = parameter.value;
    if (value.numel() == 0) continue;
    if (row < 0 && value.requires_grad()) {
      throw InvalidArgument(fmt::format(
          "step: {} was unfrozen, but required no gradient when this optimizer was made; make a new optimizer",
          parameter.name));
    }
    if (row < 0) continue;
    const bool is_statistic = parameter.role == Role::kStatistic;
    // One that no optimizer may move belongs to the one that has its gradient or its backup.
    const bool is_own = !value.impl().storage->is_address_taken()
                            ? lies_at(value, is_statistic ? statistics_.values : parameters_.values, row)
                        : is_statistic
                            ? !parameter.backup.defined() || lies_at(parameter.backup, statistics_.backups, row)
                            : lies_at(value.grad(), parameters_.gradients, row);
    if (is_own) continue;
    throw InvalidArgument(
        fmt::format("step: {} was given to another optimizer after this one was made, or shares its memory with "
                    "another parameter; give each tensor to one optimizer",
                    parameter.name));
  }
}

void Optimizer::step() const {
  require_own_parameters();
  if (usage_->is_swapped) {
    throw InvalidArgument("step: the model holds the moving averages; call swap_average() again to go on training");
  }
  if (settings_.adapt_loss_scale && !usage_->gave_loss_scale && std::ranges::count(written_gradients(), true) > 0) {
    throw InvalidArgument(
        "step: loss_scaling is on, but the loss was not scaled; call loss.backward(optimizer.loss_scale())");
  }
  if (parallel_ != nullptr) parallel_->end_batch(/*updates=*/true);
  mark_reached();
  write_update_settings(settings_on_device_, settings_);
  std::function<void(const CustomUpdate&)> custom;
  if (custom_) custom = [this](const CustomUpdate& flat) { run_custom(flat); };
  read_mirrored();
  apply_update(rule_, settings_on_device_, parameters_, statistics_, state_, custom);
  write_mirrored();
}

void Optimizer::set_lr(double lr) {
  for (const Role role : kTrained) set_lr(role, lr);
}

void Optimizer::set_lr(Role role, double lr) { settings_.groups[group_of(role)].lr = checked("lr", lr); }

double Optimizer::lr(Role role) const { return settings_.groups[group_of(role)].lr; }

void Optimizer::set_lr_factor(size_t group, double factor) const {
  if (group >= group_members_.size()) {
    throw InvalidArgument(
        fmt::format("set_lr_factor: got group {}, and the optimizer has {}", group, group_members_.size()));
  }
  checked("lr_factor", factor);
  for (const int64_t number : group_members_[group]) select(parameters_.lr_factors, 0, number).fill(factor);
}

void Optimizer::set_momentum(double momentum) {
  for (GroupSettings& group : settings_.groups) group.momentum = checked("momentum", momentum, 1);
}

Tensor Optimizer::loss_scale() const {
  usage_->gave_loss_scale = true;
  return reshape(slice(state_, 0, 0, 1), {});
}

void Optimizer::swap_average() const {
  if (!parameters_.average.defined()) throw InvalidArgument("swap_average: the optimizer's ema_decay is 0");
  const DeviceScope on(state_.device());
  // The averages start at the first step.
  constexpr int64_t kSteps = offsetof(UpdateState, steps) / sizeof(int32_t);
  const Tensor steps = internal_view(slice(state_, 0, kSteps, kSteps + 1));
  steps.impl().dtype = DType::kInt32;
  const Tensor has_started = steps > 0;
  read_mirrored();
  const Tensor averages[] = {where(has_started, parameters_.average, parameters_.values),
                             where(has_started, statistics_.average, statistics_.values)};
  parameters_.average.copy_from(parameters_.values);
  statistics_.average.copy_from(statistics_.values);
  parameters_.values.copy_from(averages[0]);
  statistics_.values.copy_from(averages[1]);
  write_mirrored();
  usage_->is_swapped = !usage_->is_swapped;
}

StateDict Optimizer::state_dict() const {
  mark_reached();
  StateDict state{{"counters", state_}};
  std::map<std::string, const TensorImpl*> named;
  for (const Entry& entry : entries_) {
    const Parameter& parameter = entry.parameter;
    if (entry.first_row < 0) continue;
    if (named.try_emplace(parameter.name, &parameter.value.impl()).first->second != &parameter.value.impl()) {
      throw InvalidArgument(
          fmt::format("optimizer: two parameters are called {}; take them all from one Module, so "
                      "that their state can be told apart",
                      parameter.name));
    }
    const auto add = [&](const std::string& kind, const Tensor& flat) {
      if (!flat.defined()) return;
      state[kind + parameter.name] = parameter.as_stored(part(flat, entry.first_row, parameter.value));
    };
    if (parameter.role == Role::kStatistic) {
      add("average/", statistics_.average);
      continue;
    }
    add("average/", parameters_.average);
    add("gradient/", parameters_.gradients);
    add("first_moment/", parameters_.first_moments);
    add("second_moment/", parameters_.second_moments);
    for (size_t i = 0; i < state_names_.size(); ++i) add("state/" + state_names_[i] + "/", parameters_.more_state[i]);
    state["reached/" + parameter.name] = select(parameters_.reached, 0, entry.number);
    if (is_adam(rule_) || custom_) state["steps/" + parameter.name] = select(parameters_.steps, 0, entry.number);
    if (!group_members_.empty()) state["lr_factor/" + parameter.name] = select(parameters_.lr_factors, 0, entry.number);
  }
  return state;
}

}  // namespace berth::optim
