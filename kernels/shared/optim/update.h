// An optimizer step over flat buffers. All that varies from step to step lives in device memory, and the decision to
// skip a step is taken there, so the host never waits.
#pragma once

#include "kernels/shared/optim/muon.h"

namespace berth::kernels {

struct WriteSettings : IndexedKernel {
  UpdateSettings settings;
  StepPlan* plan = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t /*index*/) const {
    plan->settings = settings;
  }
};

struct PlanStep : IndexedKernel {
  static constexpr int kStepsBeforeDoubling = 2000;
  const float* sum_of_squares = nullptr;  // Of the scaled gradient.
  UpdateState* state = nullptr;
  StepPlan* plan = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t /*index*/) const {
    const UpdateSettings& settings = plan->settings;
    const float norm = sqrt(*sum_of_squares) / state->loss_scale;
    const float clip = settings.max_gradient_norm > 0 ? min(settings.max_gradient_norm / (norm + 1e-6F), 1.0F) : 1.0F;
    state->gradient_norm = norm;
    plan->apply = norm < INFINITY;
    plan->is_first = state->steps == 0;
    plan->gradient_factor = clip / state->loss_scale;
    ++(plan->apply ? state->steps : state->skipped_steps);
    state->skipped_in_a_row = plan->apply ? 0 : state->skipped_in_a_row + 1;

    const auto steps = static_cast<double>(state->steps);
    const double ramp = settings.ema_ramp > 0 ? -::expm1(-steps / settings.ema_ramp) : 1;
    plan->ema_weight = static_cast<float>(1 - settings.ema_decay * ramp);

    if (!settings.adapt_loss_scale) return;
    if (!plan->apply || ++state->steps_at_this_scale == kStepsBeforeDoubling) {
      state->loss_scale = min(max(state->loss_scale * (plan->apply ? 2.0F : 0.5F), 1.0F), 0x1p24F);
      state->steps_at_this_scale = 0;
    }
  }
};

// Has an index for each parameter.
struct PlanParameters : IndexedKernel {
  UpdateRule rule = UpdateRule::kSgd;
  const StepPlan* plan = nullptr;
  const float* reached = nullptr;
  int32_t* steps = nullptr;
  ParameterPlan* plans = nullptr;
  // These three are optional.
  const float* lr_factors = nullptr;
  const float* weight_decays = nullptr;
  const MuonMatrix* matrices = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    ParameterPlan own;
    own.moves = plan->apply && reached[index] != 0;
    own.is_orthogonalized = matrices != nullptr && matrices[index].rows > 0;
    if (own.moves) ++steps[index];
    own.steps = static_cast<float>(steps[index] + (own.moves ? 0 : 1));
    if (own.moves && is_adam(rule)) {
      const auto taken = static_cast<double>(steps[index]);
      const auto correction = [taken](double beta) { return static_cast<float>(1 / (1 - ::pow(beta, taken))); };
      for (int group = 0; group < kMaxParameterGroups; ++group) {
        own.first_correction[group] =
            correction(rule == UpdateRule::kMuon ? plan->settings.beta1 : plan->settings.groups[group].momentum);
      }
      own.second_correction = correction(plan->settings.beta2);
    }
    if (lr_factors != nullptr) own.lr_factor = lr_factors[index];
    if (weight_decays != nullptr) own.weight_decay = weight_decays[index];
    plans[index] = own;
  }
};

// Moves an optional average toward `value`. It starts from the value `before` the first step, and so includes whatever
// was loaded after the optimizer was made.
template <class L>
BERTH_KERNEL void follow(float* average, int64_t at, L before, L value, const StepPlan& plan) {
  if (average == nullptr) return;
  const L old = plan.is_first ? before : load<L>(average, at);
  store(average, at, old + L(plan.ema_weight) * (value - old));
}

// What the kernels over the parameters' flat buffers share.
struct ParameterRows : MapKernel {
  int64_t group_ends[kMaxParameterGroups] = {};  // In rows.
  const StepPlan* plan = nullptr;
  const ParameterPlan* plans = nullptr;
  const int32_t* owners = nullptr;  // Each row's index in `plans`.
  float* values = nullptr;
  const float* gradients = nullptr;

  BERTH_KERNEL int group_of(int64_t row) const {
    int index = 0;
    for (int i = 0; i + 1 < kMaxParameterGroups; ++i) index += row >= group_ends[i] ? 1 : 0;
    return index;
  }

  BERTH_KERNEL GroupSettings settings_of(int group, const ParameterPlan& own) const {
    const GroupSettings& shared = plan->settings.groups[group];
    return {shared.lr * own.lr_factor, shared.momentum, own.weight_decay < 0 ? shared.weight_decay : own.weight_decay};
  }
};

// Clips, updates, averages and rounds in one pass. The buffers that the rule does not use are null, and `average` and
// `rounded` are optional.
struct UpdateParameters : ParameterRows {
  UpdateRule rule = UpdateRule::kSgd;
  float* first = nullptr;
  float* second = nullptr;
  float* mean_gradients = nullptr;  // Of centered RMSprop.
  float* average = nullptr;
  Buffer rounded;
  const float* muon_directions = nullptr;  // For the first group.
  const float* custom_values = nullptr;    // What the user's function gave.

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    if (!plan->apply) return;
    const int64_t at = row * kFlatRow + col;
    const ParameterPlan& own = plans[owners[row]];
    const L before = load<L>(values, at);
    if (!own.moves) return follow(average, at, before, before, *plan);
    const L value = rule == UpdateRule::kCustom ? load<L>(custom_values, at) : updated(before, at, group_of(row), own);
    store(values, at, value);
    follow(average, at, before, value, *plan);
    if (rounded.data != nullptr) store(rounded, at, value);
  }

  // Also moves the moments on.
  template <class L>
  BERTH_KERNEL L updated(L value, int64_t at, int group, const ParameterPlan& own) const {
    const GroupSettings settings = settings_of(group, own);
    const bool decoupled = rule == UpdateRule::kAdamW || rule == UpdateRule::kMuon;
    if (decoupled) value = value * L(1 - settings.lr * settings.weight_decay);
    if (own.is_orthogonalized) {
      value = value - L(settings.lr) * load<L>(muon_directions, at);
      if (rule == UpdateRule::kMuon) return value;
    }
    L gradient = load<L>(gradients, at) * L(plan->gradient_factor);
    if (!decoupled) gradient = gradient + value * L(settings.weight_decay);
    const float momentum = rule == UpdateRule::kMuon ? plan->settings.beta1 : settings.momentum;
    const L kept = load<L>(first, at) * L(momentum);

    if (is_adam(rule)) {
      const L velocity = kept + gradient * L(1 - momentum);
      store(first, at, velocity);
      const L square = blend(second, at, gradient * gradient);
      const L deviation = sqrt(square * L(own.second_correction)) + L(plan->settings.epsilon);
      return value - L(settings.lr * own.first_correction[group]) * velocity / deviation;
    }
    if (rule == UpdateRule::kRmsProp) {
      const L mean = mean_gradients != nullptr ? blend(mean_gradients, at, gradient) : L(0.0F);
      const L variance = max(blend(second, at, gradient * gradient) - mean * mean, L(0.0F));
      gradient = gradient / (sqrt(variance) + L(plan->settings.epsilon));
    }
    const L velocity = kept + gradient;
    store(first, at, velocity);
    return value - L(settings.lr) * (rule == UpdateRule::kNesterov ? gradient + velocity * L(momentum) : velocity);
  }

  // Takes `term` into a moving average whose decay is beta2.
  template <class L>
  BERTH_KERNEL L blend(float* moments, int64_t at, L term) const {
    const L moment = load<L>(moments, at) * L(plan->settings.beta2) + term * L(1 - plan->settings.beta2);
    store(moments, at, moment);
    return moment;
  }
};

// Writes what a user's update function gets: a copy of the values, the unscaled and clipped gradients, and for each
// parameter its rate, momentum, weight decay and count of steps.
struct PrepareCustomUpdate : ParameterRows {
  static constexpr int kScalars = 4;

  float* copied_values = nullptr;
  float* clipped_gradients = nullptr;
  float* scalars = nullptr;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const int64_t at = row * kFlatRow + col;
    store(copied_values, at, load<L>(values, at));
    store(clipped_gradients, at, plan->apply ? load<L>(gradients, at) * L(plan->gradient_factor) : L(0.0F));
    const int64_t owner = owners[row];
    if (col > 0 || (row > 0 && owners[row - 1] == owner)) return;
    const GroupSettings settings = settings_of(group_of(row), plans[owner]);
    float* own = scalars + kScalars * owner;
    own[0] = settings.lr;
    own[1] = settings.momentum;
    own[2] = settings.weight_decay;
    own[3] = plans[owner].steps;
  }
};

// Keeps the state that a user's update function gave, for the parameters that move.
struct CommitCustomState : ParameterRows {
  const float* proposed = nullptr;
  float* state = nullptr;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const int64_t at = row * kFlatRow + col;
    if (plans[owners[row]].moves) store(state, at, load<L>(proposed, at));
  }
};

// Empties the statistics' backups. A statistic first returns to its backup if it is not finite, if the step is skipped,
// or if there is no `plan`.
struct SettleStatistics : MapKernel {
  const StepPlan* plan = nullptr;
  float* values = nullptr;
  float* backups = nullptr;
  float* average = nullptr;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const int64_t at = row * kFlatRow + col;
    const bool keeps = plan != nullptr && plan->apply;
    const L moved = load<L>(values, at);
    const L backup = load<L>(backups, at);
    const L before = if_equal(backup, L(kNoBackup), moved, backup);
    const L value = keeps ? if_greater(L(INFINITY), abs(moved), moved, before) : before;
    store(values, at, value);
    store(backups, at, L(kNoBackup));
    if (keeps) follow(average, at, before, value, *plan);
  }
};

BERTH_KERNEL_FAMILY(UpdateKernels, WriteSettings, PlanStep, PlanParameters, UpdateParameters, PrepareCustomUpdate,
                    CommitCustomState, SettleStatistics, PackDirections, UnpackDirections, InverseNorms,
                    IterationFactors);

}  // namespace berth::kernels
