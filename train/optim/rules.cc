// The optimizers that differ from Optimizer only in how they are made.
#include "berth/train/optimizer.h"
#include "train/optim/settings.h"

namespace berth::optim {
namespace {

template <class Options>
GroupSettings shared_settings(const Options& options) {
  return {checked("lr", options.lr), checked("momentum", options.momentum, 1),
          checked("weight_decay", options.weight_decay)};
}

// Without an epsilon, a gradient of zero would give 0 / 0.
float positive_epsilon(double epsilon) { return std::max(checked("epsilon", epsilon), 1e-30F); }

double aspect_scale(int64_t rows, int64_t cols) {
  return std::sqrt(std::max(static_cast<double>(rows) / static_cast<double>(cols), 1.0));
}

}  // namespace

Optimizer::Optimizer(const std::vector<Parameter>& parameters, const CustomOptions& options,
                     std::function<void(ParameterUpdate&)> update)
    : Optimizer(parameters, UpdateRule::kCustom, shared_settings(options), {}, options.step, options.groups) {
  if (!update) throw InvalidArgument("optimizer: the update function is empty");
  custom_ = std::make_shared<const std::function<void(ParameterUpdate&)>>(std::move(update));
  add_state(options.state);
}

Sgd::Sgd(const std::vector<Parameter>& parameters, const SgdOptions& options)
    : Optimizer(parameters, options.nesterov ? UpdateRule::kNesterov : UpdateRule::kSgd, shared_settings(options), {},
                options.step, options.groups) {}

AdamW::AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options)
    : Optimizer(parameters, options.decoupled_weight_decay ? UpdateRule::kAdamW : UpdateRule::kAdam,
                {checked("lr", options.lr), checked("beta1", options.beta1, 1),
                 checked("weight_decay", options.weight_decay)},
                {.beta2 = checked("beta2", options.beta2, 1), .epsilon = positive_epsilon(options.epsilon)},
                options.step, options.groups) {}

RmsProp::RmsProp(const std::vector<Parameter>& parameters, const RmsPropOptions& options)
    : Optimizer(parameters, UpdateRule::kRmsProp, shared_settings(options),
                {.beta2 = checked("alpha", options.alpha, 1), .epsilon = positive_epsilon(options.epsilon)},
                options.step, options.groups) {
  if (options.centered) add_state({"mean_gradient"});
}

Muon::Muon(const std::vector<Parameter>& parameters, const MuonOptions& options)
    : Optimizer(parameters, UpdateRule::kMuon, shared_settings(options),
                {.beta1 = checked("beta1", options.beta1, 1),
                 .beta2 = checked("beta2", options.beta2, 1),
                 .epsilon = positive_epsilon(options.epsilon)},
                options.step, options.groups) {
  require_paths("adamw", options.adamw, parameters);
  add_muon([&](const Parameter& weight) -> std::optional<double> {
    const auto holds_it = [&](const std::string& path) { return is_under(weight, path); };
    if (weight.value.rank() < 2 || std::ranges::any_of(options.adamw, holds_it)) return std::nullopt;
    const int64_t rows = weight.value.size(0);
    const int64_t cols = weight.value.numel() / rows;
    if (options.scale == MuonOptions::Scale::kOriginal) return aspect_scale(rows, cols);
    return 0.2 * std::sqrt(std::max(rows, cols));
  });
}

MuSgd::MuSgd(const std::vector<Parameter>& parameters, const MuSgdOptions& options)
    : Optimizer(parameters, UpdateRule::kNesterov, shared_settings(options), {}, options.step, options.groups) {
  checked("muon_scale", options.muon_scale);
  add_muon([&](const Parameter& weight) -> std::optional<double> {
    const Shape shape = weight.as_stored(weight.value).shape();
    if (shape.rank() != 2 && shape.rank() != 4) return std::nullopt;
    return options.muon_scale * aspect_scale(shape[-2], shape[-1]);
  });
}

}  // namespace berth::optim
