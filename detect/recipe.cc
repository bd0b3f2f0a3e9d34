#include "recipe.h"

#include <fmt/core.h>
#include <strings.h>

#include "berth/allocator/error.h"
#include "berth/detect/batches.h"
#include "berth/detect/step.h"
#include "berth/kernels/thread_pool.h"
#include "berth/train/schedule.h"

namespace berth::detect {
namespace {

constexpr int kMostEpochs = 100'000'000;

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

}  // namespace

void require_range(std::string_view name, double value, double low, double high) {
  if (value >= low && value <= high) return;
  throw InvalidArgument(fmt::format("{} is {}, expected {} to {}", name, value, low, high));
}

std::string_view parse_optimizer(const std::string& name) {
  for (const char* known : {"auto", "SGD", "AdamW"}) {
    if (strcasecmp(name.c_str(), known) == 0) return known;
  }
  throw InvalidArgument(fmt::format("optimizer is '{}', expected auto, SGD or AdamW", name));
}

void check(const TrainOptions& options) {
  if (options.data.empty()) throw InvalidArgument("data is missing; give a data.yaml, or the folder that holds one");
  if (options.epochs && options.steps) throw InvalidArgument("got both epochs and steps, expected one of them");
  parse_optimizer(options.optimizer);
  require_range("epochs", options.epochs.value_or(1), 1, kMostEpochs);
  require_range("steps", static_cast<double>(options.steps.value_or(1)), 1, kMostEpochs);
  require_range("imgsz", options.imgsz.value_or(1), 1, kMaxImgsz);
  if (options.batch != kAutoBatch) require_range("batch", options.batch, 1, kMaxBatch);
  require_range("nbs", options.nbs, 1, kMaxBatch);
  require_range("workers", options.workers.value_or(0), 0, 1024);
  require_range("lr0", options.lr0.value_or(0), 0, 10);
  require_range("lrf", options.lrf, 0, 1);
  require_range("momentum", options.momentum.value_or(0), 0, 0.9999);
  require_range("weight_decay", options.weight_decay, 0, 1);
  require_range("warmup_epochs", options.warmup_epochs, 0, kMostEpochs);
  require_range("warmup_momentum", options.warmup_momentum, 0, 0.9999);
  require_range("warmup_bias_lr", options.warmup_bias_lr.value_or(0), 0, 10);
  require_range("box", options.gains.box_gain, 0, 1000);
  require_range("cls", options.gains.class_gain, 0, 1000);
  require_range("dfl", options.gains.distribution_gain, 0, 1000);
  require_range("close_mosaic", options.close_mosaic, 0, kMostEpochs);
  check(options.augment);
}

int default_workers() { return std::clamp(available_cores() / 2, 1, 8); }

Recipe::Recipe(TrainOptions options, int64_t images, int classes)
    : options_(std::move(options)),
      batches_per_epoch_(divide_up(images, options_.batch)),
      epochs_(options_.steps ? static_cast<int>(divide_up(*options_.steps, batches_per_epoch_))
                             : options_.epochs.value_or(100)),
      batches_(options_.steps.value_or(epochs_ * batches_per_epoch_)),
      warmup_batches_(std::llround(std::min<double>(options_.warmup_epochs, epochs_ - 1) *
                                   static_cast<double>(batches_per_epoch_))),
      full_accumulation_(std::max<int64_t>(std::llrint(static_cast<double>(options_.nbs) / options_.batch), 1)) {
  const std::string_view asked = parse_optimizer(options_.optimizer);
  int64_t updates = divide_up(images, std::max(options_.batch, options_.nbs)) * epochs_;
  if (options_.steps) {
    // Such a run may be shorter than an epoch, so warm-up and the closing of mosaic each get at most a tenth of it.
    updates = batches_ / full_accumulation_;
    warmup_batches_ = std::min<int64_t>(std::llround(options_.warmup_epochs * static_cast<double>(batches_per_epoch_)),
                                        batches_ / 10);
    options_.close_mosaic = std::min(options_.close_mosaic, epochs_ / 10);
  }
  options_.optimizer = asked != "auto" ? asked : updates > 10'000 ? "SGD" : "AdamW";
  options_.lr0 = options_.lr0.value_or(is_sgd() ? 0.01 : 0.01 / (4 + classes));
  options_.momentum = options_.momentum.value_or(is_sgd() ? 0.937 : 0.9);
  options_.warmup_bias_lr = options_.warmup_bias_lr.value_or(asked == "SGD" ? 0.1 : 0);
  options_.workers = options_.workers.value_or(default_workers());
  if (!options_.steps) options_.epochs = epochs_;
}

optim::Optimizer Recipe::make_optimizer(const std::vector<Parameter>& parameters, DType dtype) const {
  const double decay = options_.weight_decay * options_.batch * static_cast<double>(full_accumulation_) / options_.nbs;
  if (is_sgd()) return optim::Sgd(parameters, {.weight_decay = decay, .nesterov = true, .step = step_options(dtype)});
  return optim::AdamW(parameters, {.beta1 = *options_.momentum, .weight_decay = decay, .step = step_options(dtype)});
}

double Recipe::warmed(int64_t batch) const {
  return warmup_batches_ == 0 ? 1 : static_cast<double>(batch) / static_cast<double>(warmup_batches_);
}

void Recipe::schedule(optim::Optimizer& optimizer, int64_t batch) const {
  const int64_t epoch = batch / batches_per_epoch_;
  const double progress = options_.steps ? static_cast<double>(batch) / static_cast<double>(batches_)
                                         : static_cast<double>(epoch) / epochs_;
  const double rate =
      (options_.cos_lr ? optim::cosine : optim::linear)(*options_.lr0, *options_.lr0 * options_.lrf, progress);
  optimizer.set_lr(optim::linear(0, rate, warmed(batch)));
  optimizer.set_lr(Role::kBias, optim::linear(*options_.warmup_bias_lr, rate, warmed(batch)));
  if (is_sgd()) optimizer.set_momentum(optim::linear(options_.warmup_momentum, *options_.momentum, warmed(batch)));
}

int64_t Recipe::accumulation(int64_t batch) const {
  return std::llrint(optim::linear(1, static_cast<double>(full_accumulation_), warmed(batch)));
}

}  // namespace berth::detect
