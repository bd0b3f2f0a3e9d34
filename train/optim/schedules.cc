#include "berth/train/optimizer.h"
#include "host/json_fields.h"
#include "host/require_range.h"

namespace berth::optim {
namespace {

double rise_and_fall(double start, double peak, double end, double rise, double progress) {
  require_range("one_cycle: rise", rise, 0, 1);
  if (progress >= 1) return end;
  if (progress <= 0) return rise > 0 ? start : peak;
  return progress < rise ? cosine(start, peak, progress / rise) : cosine(peak, end, (progress - rise) / (1 - rise));
}

}  // namespace

double step_decay(double start, double gamma, const std::vector<double>& milestones, double progress) {
  constexpr double kRounding = 1e-12;  // Two ways to compute one fraction may differ in the last bit.
  for (const double milestone : milestones) {
    require_range("step_decay: a milestone, as a part of the run,", milestone, 0, 1);
    if (progress + kRounding >= milestone) start *= gamma;
  }
  return start;
}

double one_cycle(double peak, double progress, const OneCycleOptions& options) {
  const double start = peak / options.div_factor;
  return rise_and_fall(start, peak, start / options.final_div_factor, options.rise, progress);
}

double one_cycle_momentum(double progress, const OneCycleOptions& options) {
  return rise_and_fall(options.max_momentum, options.base_momentum, options.max_momentum, options.rise, progress);
}

struct Plateau::Schema {
  static void fields(auto& json, Plateau& s) {
    json("best", s.best_)("bad_epochs", s.bad_epochs_)("cooling", s.cooling_)("reductions", s.reductions_);
  }
};

Plateau::Plateau(const PlateauOptions& options, bool higher_is_better)
    : options_(options), higher_is_better_(higher_is_better) {
  require_range("Plateau: factor", options.factor, 0, 1);
  require_range("Plateau: patience", options.patience, 0, 1e9);
  require_range("Plateau: threshold", options.threshold, 0, 1);
  require_range("Plateau: cooldown", options.cooldown, 0, 1e9);
  require_range("Plateau: min_lr", options.min_lr, 0, 1e9);
}

bool Plateau::update(double score) {
  if (higher_is_better_) score = -score;
  if (score < (std::isinf(best_) ? best_ : best_ - options_.threshold * std::abs(best_))) {
    best_ = score;
    bad_epochs_ = 0;
  } else if (cooling_ == 0) {
    ++bad_epochs_;
  }
  cooling_ = std::max(cooling_ - 1, 0);
  if (bad_epochs_ <= options_.patience) return false;
  bad_epochs_ = 0;
  cooling_ = options_.cooldown;
  ++reductions_;
  return true;
}

bool Plateau::step(Optimizer& optimizer, double score) {
  if (!update(score)) return false;
  for (const Role role : {Role::kWeight, Role::kNormScale, Role::kBias}) {
    optimizer.set_lr(role, reduced(optimizer.lr(role), 1));
  }
  return true;
}

double Plateau::reduced(double lr, int times) const {
  return std::max(lr * std::pow(options_.factor, times), std::min(lr, options_.min_lr));
}

std::string Plateau::state() const { return JsonFields<Schema>::write(*this); }

void Plateau::load_state(std::string_view text) {
  Plateau saved;
  try {
    saved = JsonFields<Schema>::read<Plateau>("text", text);
  } catch (const InvalidArgument& cause) {
    throw InvalidArgument(fmt::format("Plateau: cannot load the state: {}", cause.what()));
  }
  saved.options_ = options_;
  saved.higher_is_better_ = higher_is_better_;
  *this = saved;
}

}  // namespace berth::optim
