// Two optimizer steps. The inputs are the parameters, each step's scaled gradient, and the statistics before and after
// the second step's pass. The result stacks the parameters, their average, the statistics and their average.
#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/update.h"
#include "tests/core/ops/reference.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

constexpr int64_t kFirstGroupRows = 2;
constexpr float kLossScale = 4;

Tensor copy_of(const Tensor& x) {
  Tensor copy = empty(x.shape());
  copy.copy_from(x.detach());
  return copy;
}

Tensor two_steps(const Operands& x, UpdateRule rule, const UpdateSettings& settings) {
  const Shape& shape = x[0].shape();
  FlatParameters parameters = {
      copy_of(x[0]), {}, zeros(shape), zeros(shape), copy_of(x[0]), {kFirstGroupRows, shape[0], shape[0], shape[0]}};
  parameters.owners = arange(shape[0]);
  parameters.reached = ones({shape[0]});
  parameters.steps = zeros({shape[0]}, DType::kInt32);
  const FlatStatistics statistics = {copy_of(x[3]), full(x[3].shape(), kNoBackup), copy_of(x[3])};
  const Tensor state = make_update_state({.loss_scale = kLossScale});
  for (const int step : {1, 2}) {
    parameters.gradients = copy_of(x[step]);
    if (step == 2) {
      statistics.backups.copy_from(statistics.values);
      statistics.values.copy_from(x[4].detach());
    }
    apply_update(rule, make_update_settings(settings), parameters, statistics, state);
  }
  return concat({parameters.values, parameters.average, statistics.values, statistics.average}, 0);
}

Array two_steps(const Point& x, UpdateRule rule, const UpdateSettings& settings) {
  Array values = x[0];
  Array first(values.shape);
  Array second(values.shape);
  Array average = values;
  Array statistics = x[3];
  Array statistics_average = statistics;
  int steps = 0;
  for (const int input : {1, 2}) {
    const double norm = std::sqrt(math::sum(math::zip(x[input], x[input], std::multiplies()))[0]) / kLossScale;
    if (!std::isfinite(norm)) continue;
    ++steps;
    const double clip = settings.max_gradient_norm > 0 ? std::min(1.0, settings.max_gradient_norm / norm) : 1;
    for (int64_t i = 0; i < values.size(); ++i) {
      const GroupSettings& group = settings.groups[i < kFirstGroupRows * kFlatRow ? 0 : 1];
      const double decay =
          rule == UpdateRule::kAdam || rule == UpdateRule::kRmsProp ? 0 : group.weight_decay * values[i];
      const double gradient = x[input][i] / kLossScale * clip + (group.weight_decay * values[i] - decay);
      if (is_adam(rule)) {
        first[i] = std::lerp(gradient, first[i], group.momentum);
        second[i] = std::lerp(gradient * gradient, second[i], settings.beta2);
        const double deviation = std::sqrt(second[i] / (1 - std::pow(settings.beta2, steps))) + settings.epsilon;
        values[i] -= group.lr * (decay + first[i] / (1 - std::pow(group.momentum, steps)) / deviation);
      } else if (rule == UpdateRule::kRmsProp) {
        second[i] = std::lerp(gradient * gradient, second[i], settings.beta2);
        first[i] = group.momentum * first[i] + gradient / (std::sqrt(second[i]) + settings.epsilon);
        values[i] -= group.lr * first[i];
      } else {
        first[i] = group.momentum * first[i] + gradient + decay;
        values[i] -= group.lr * (rule == UpdateRule::kSgd ? first[i] : gradient + decay + group.momentum * first[i]);
      }
    }
    if (input == 2) statistics = x[4];
    const double kept = settings.ema_decay * (1 - std::exp(-steps / double{settings.ema_ramp}));
    const auto follow = [=](double old, double now) { return std::lerp(now, old, kept); };
    average = math::zip(average, values, follow);
    statistics_average = math::zip(statistics_average, statistics, follow);
  }
  return math::concat({values, average, statistics, statistics_average}, 0);
}

Row update(const std::string& name, UpdateRule rule, int64_t rows, float max_gradient_norm, bool overflow = false) {
  const UpdateSettings settings = {.groups = {{0.1F, 0.9F, 0.05F}, {0.25F, 0.5F, 0}},
                                   .beta2 = 0.99F,
                                   .epsilon = 1e-3F,
                                   .max_gradient_norm = max_gradient_norm,
                                   .ema_decay = 0.9F,
                                   .ema_ramp = 2};
  std::vector<Input> inputs(3, parameter({rows, kFlatRow}));
  inputs.resize(5, parameter({1, kFlatRow}));
  if (overflow) {
    inputs[2].values = noise(2, rows * kFlatRow, -1, 1);
    inputs[2].values.back() = INFINITY;
  }
  return {"apply_update " + name,
          inputs,
          CALL(two_steps(x, rule, settings)),
          MATH(two_steps(x, rule, settings)),
          {.result = DType::kFloat32, .has_gradient = false}};
}

}  // namespace

std::vector<Row> update_rows() {
  return {update("sgd", UpdateRule::kSgd, 3, 0),
          update("nesterov, clipped", UpdateRule::kNesterov, 5, 1),
          update("adamw", UpdateRule::kAdamW, 5, 100),
          update("adamw, large and clipped", UpdateRule::kAdamW, 600, 10),
          update("adam", UpdateRule::kAdam, 5, 100),
          update("rmsprop", UpdateRule::kRmsProp, 5, 100),
          update("skips an infinite gradient", UpdateRule::kAdamW, 3, 1, true)};
}

}  // namespace berth::test
