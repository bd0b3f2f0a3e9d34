#include "berth/core/ops/update.h"

#include "berth/core/ops/creation.h"
#include "core/ops/muon.h"
#include "kernels/shared/optim/update.h"

namespace berth {
namespace {

const Shape& state_shape() {
  static const Shape shape{sizeof(UpdateState) / sizeof(float)};
  return shape;
}

// A step keeps what it derives from the settings beside them.
kernels::StepPlan* plan_in(const Op& op, const Tensor& settings) {
  op.will_write(settings, "the settings' memory", DType::kUInt8, {sizeof(kernels::StepPlan)});
  return data<kernels::StepPlan>(settings);
}

// Gives the number of rows that the buffers share.
int64_t check_flat(const Op& op, std::initializer_list<Tensor> required, const Tensor& optional) {
  const Shape shape{required.begin()->numel() / kFlatRow, kFlatRow};
  const auto check = [&](const Tensor& flat) {
    op.will_write(flat, "a flat buffer", DType::kFloat32, shape);
    op.require(flat.is_contiguous(), "a flat buffer has strides {}, expected a contiguous one", flat.strides());
  };
  for (const Tensor& flat : required) check(flat);
  if (optional.defined()) check(optional);
  return shape[0];
}

kernels::SettleStatistics settling(const Op& op, const FlatStatistics& statistics, const kernels::StepPlan* plan) {
  const int64_t rows = check_flat(op, {statistics.values, statistics.backups}, statistics.average);
  return {{rows, kFlatRow}, plan, data(statistics.values), data(statistics.backups), data(statistics.average)};
}

// Checks a tensor that the step only reads.
void check_input(const Op& op, const Tensor& x, std::string_view role, DType dtype, const Shape& shape) {
  op.input(x, role, dtype, shape);
  op.require(x.device() == op.device() && x.is_contiguous(), "{} must be contiguous and on {}", role,
             op.device().name());
}

// Gives the number of rows.
int64_t check_parameters(const Op& op, UpdateRule rule, const FlatParameters& parameters) {
  const int64_t rows = check_flat(op, {parameters.values}, parameters.average);
  const auto check_also = [&](const Tensor& flat) { check_flat(op, {parameters.values, flat}, {}); };
  if (rule != UpdateRule::kCustom) check_also(parameters.first_moments);
  if (is_adam(rule) || rule == UpdateRule::kRmsProp || parameters.muon) check_also(parameters.second_moments);
  for (const Tensor& flat : parameters.more_state) check_also(flat);
  const int64_t count = parameters.steps.defined() ? parameters.steps.numel() : 0;
  check_input(op, parameters.gradients, "the gradients", DType::kFloat32, parameters.values.shape());
  check_input(op, parameters.owners, "the rows' owners", DType::kInt32, {rows});
  check_input(op, parameters.reached, "the flags of reached parameters", DType::kFloat32, {count});
  op.will_write(parameters.steps, "the counts of steps", DType::kInt32, {count});
  for (const Tensor& own : {parameters.lr_factors, parameters.weight_decays}) {
    if (own.defined()) check_input(op, own, "the parameters' own settings", DType::kFloat32, {count});
  }
  return rows;
}

// Runs the user's function on copies, and keeps the new state. Gives the new values.
Tensor run_custom(const Op& op, const kernels::ParameterRows& rows, const FlatParameters& parameters,
                  const std::function<void(const CustomUpdate&)>& custom) {
  const auto copy_of = [&](const Tensor& flat) {
    Tensor result = op.output(flat.shape(), DType::kFloat32);
    copy(result, flat);
    return result;
  };
  const Shape& shape = parameters.values.shape();
  CustomUpdate update{op.output(shape, DType::kFloat32),
                      op.output(shape, DType::kFloat32),
                      {},
                      op.output({parameters.steps.numel(), kernels::PrepareCustomUpdate::kScalars}, DType::kFloat32)};
  for (const Tensor& flat : parameters.more_state) update.state.push_back(copy_of(flat));
  runtime::launch(op.device(), kernels::PrepareCustomUpdate{rows, data(update.values), data(update.gradients),
                                                            data(update.scalars)});
  custom(update);
  for (size_t i = 0; i < update.state.size(); ++i) {
    runtime::launch(op.device(),
                    kernels::CommitCustomState{rows, data(update.state[i]), data(parameters.more_state[i])});
  }
  return update.values;
}

}  // namespace

Tensor make_update_state(const UpdateState& state) {
  return from_bytes(std::as_bytes(std::span(&state, 1)), state_shape(), DType::kFloat32);
}

UpdateState read_update_state(const Tensor& state) {
  UpdateState result;
  state.read(std::as_writable_bytes(std::span(&result, 1)));
  return result;
}

Tensor make_update_settings(const UpdateSettings& settings) {
  Tensor memory = empty({sizeof(kernels::StepPlan)}, DType::kUInt8);
  write_update_settings(memory, settings);
  return memory;
}

void write_update_settings(const Tensor& memory, const UpdateSettings& settings) {
  const Op op("apply_update", memory.device());
  runtime::launch(op.device(), kernels::WriteSettings{{1}, settings, plan_in(op, memory)});
}

void apply_update(UpdateRule rule, const Tensor& settings, const FlatParameters& parameters,
                  const FlatStatistics& statistics, const Tensor& state,
                  const std::function<void(const CustomUpdate&)>& custom) {
  const Op op("apply_update", parameters.values.device());
  Storage& storage = *parameters.values.impl().storage;
  Storage::Rounded& rounded = storage.rounded();
  const bool keep_rounded = rounded.storage && rounded.version == storage.version() &&
                            storage.bytes() == parameters.values.numel() * sizeof(float);

  op.will_write(state, "the state", DType::kFloat32, state_shape());
  const int64_t parameter_rows = check_parameters(op, rule, parameters);
  op.require((rule == UpdateRule::kCustom) == static_cast<bool>(custom),
             "a function goes with kCustom, and no other rule");
  const int64_t count = parameters.steps.numel();

  kernels::StepPlan* plan = plan_in(op, settings);
  const MuonPlan::Workspace muon = parameters.muon ? parameters.muon->allocate(op, parameters) : MuonPlan::Workspace();
  const kernels::SettleStatistics settle = settling(op, statistics, plan);
  const Tensor plans = op.output({count, sizeof(kernels::ParameterPlan)}, DType::kUInt8);
  const Tensor sum_of_squares = op.output({}, DType::kFloat32);
  sum_all(sum_of_squares, {&parameters.gradients, 1}, kernels::Term::kSquare);

  kernels::ParameterRows flat{{parameter_rows, kFlatRow},
                              {},
                              plan,
                              data<kernels::ParameterPlan>(plans),
                              data<int32_t>(parameters.owners),
                              data(parameters.values),
                              data(parameters.gradients)};
  std::copy(parameters.group_ends.begin(), parameters.group_ends.end(), flat.group_ends);
  runtime::launch(op.device(), kernels::PlanStep{{1}, data(sum_of_squares), data<UpdateState>(state), plan});
  runtime::launch(op.device(), kernels::PlanParameters{{count},
                                                       rule,
                                                       plan,
                                                       data(parameters.reached),
                                                       data<int32_t>(parameters.steps),
                                                       data<kernels::ParameterPlan>(plans),
                                                       data(parameters.lr_factors),
                                                       data(parameters.weight_decays),
                                                       parameters.muon ? parameters.muon->matrices() : nullptr});
  if (parameters.muon) parameters.muon->orthogonalize(muon, parameters, plan, data<kernels::ParameterPlan>(plans));
  const Tensor custom_values = custom ? run_custom(op, flat, parameters, custom) : Tensor();
  const bool is_centered = rule == UpdateRule::kRmsProp && !parameters.more_state.empty();
  runtime::launch(op.device(),
                  kernels::UpdateParameters{flat,
                                            rule,
                                            data(parameters.first_moments),
                                            data(parameters.second_moments),
                                            is_centered ? data(parameters.more_state[0]) : nullptr,
                                            data(parameters.average),
                                            {keep_rounded ? rounded.storage->data() : nullptr, rounded.dtype},
                                            data(muon.directions),
                                            data(custom_values)});
  runtime::launch(op.device(), settle);
  if (keep_rounded) rounded.version = storage.version();
}

void restore_statistics(const FlatStatistics& statistics) {
  const Op op("restore_statistics", statistics.values.device());
  runtime::launch(op.device(), settling(op, statistics, nullptr));
}

}  // namespace berth
