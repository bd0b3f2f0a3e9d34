#include "detect/trainer/schedule.h"

#include <fmt/core.h>
#include <strings.h>

#include "berth/core/ops/nms.h"
#include "berth/detect/batches.h"
#include "berth/detect/step.h"
#include "berth/host/error.h"
#include "berth/train/optimizer.h"
#include "host/divide_up.h"
#include "host/require_range.h"
#include "host/text.h"

namespace berth::detect {
namespace {

constexpr int kMaxEpochs = 100'000'000;
constexpr int kUsualEpochs = 100;
constexpr double kLeastFineTuningWarmup = 100;  // Batches.
constexpr double kSecondsPerHour = 3600;

AugmentOptions with_strengths(AugmentOptions augment, const TrainOptions::AugmentOverrides& strengths) {
  for_each_strength(strengths, [&augment](const char* /*name*/, auto value, auto member, const char* /*meaning*/) {
    augment.*member = value.value_or(augment.*member);
  });
  return augment;
}

AugmentOptions usual_augmentation(const DetectorTraits& traits) {
  return traits.stretches ? ssd_augmentation() : AugmentOptions();
}

}  // namespace

std::string_view parse_optimizer(const std::string& name) {
  for (const char* known : {"auto", "SGD", "MuSGD", "Adam", "AdamW"}) {
    if (strcasecmp(name.c_str(), known) == 0) return known;
  }
  throw InvalidArgument(fmt::format("optimizer is '{}', expected auto, SGD, MuSGD, Adam or AdamW", name));
}

std::optional<DType> parse_amp_dtype(const std::string& name) {
  if (name == "auto") return std::nullopt;
  if (name == "bf16" || name == "fp16") return name == "bf16" ? DType::kBFloat16 : DType::kFloat16;
  throw InvalidArgument(fmt::format("amp_dtype is '{}', expected auto, bf16 or fp16", name));
}

std::string starting_weights(const TrainOptions& options) {
  // Ultralytics' `pretrained` is also a switch, for weights that it would download.
  const std::string word = lowercase(options.pretrained);
  if (word == "false") return {};
  if (!word.empty() && word != "true") return options.pretrained;
  return is_architecture(options.model) ? "" : options.model;
}

std::vector<std::string> split_list(std::string_view text) {
  const std::vector<std::string_view> items = split_text(text, "[]()'\", ");
  return {items.begin(), items.end()};
}

void check(const TrainOptions& options) {
  if (options.data.empty()) throw InvalidArgument("data is missing; give a data.yaml, or a data set's folder");
  if (options.epochs && options.steps) throw InvalidArgument("got both epochs and steps, expected one of them");
  parse_optimizer(options.optimizer);
  parse_amp_dtype(options.amp_dtype);
  require_range("multi_scale", options.multi_scale, 0, kMaxMultiScale);
  require_range("epochs", options.epochs.value_or(1), 1, kMaxEpochs);
  require_range("steps", static_cast<double>(options.steps.value_or(1)), 1, kMaxEpochs);
  if (options.time && !(*options.time > 0 && *options.time <= 1e6)) {
    throw InvalidArgument(fmt::format("time is {}, expected hours above 0 and up to a million", *options.time));
  }
  if (!(options.fraction > 0) || (options.fraction > 1 && options.fraction != std::floor(options.fraction))) {
    throw InvalidArgument(
        fmt::format("fraction is {}, expected above 0 and up to 1, or a whole number of images", options.fraction));
  }
  require_range("patience", options.patience, 0, INT32_MAX);
  require_range("save_minutes", options.save_minutes, 0, 1e6);
  parse_cache(options.cache);
  require_range("imgsz", options.imgsz.value_or(1), 1, kMaxImgsz);
  if (options.batch != kAutoBatch) require_range("batch", options.batch, 1, kMaxBatch);
  require_range("nbs", options.nbs.value_or(1), 1, kMaxBatch);
  require_range("workers", options.workers.value_or(0), 0, 1024);
  require_range("lr0", options.lr0.value_or(0), 0, 10);
  require_range("lrf", options.lrf, 0, 1);
  require_range("momentum", options.momentum.value_or(0), 0, 0.9999);
  require_range("weight_decay", options.weight_decay, 0, 1);
  require_range("warmup_epochs", options.warmup_epochs, 0, kMaxEpochs);
  require_range("warmup_momentum", options.warmup_momentum, 0, 0.9999);
  require_range("warmup_bias_lr", options.warmup_bias_lr.value_or(0), 0, 10);
  require_range("box", options.gains.box_gain.value_or(0), 0, 1000);
  require_range("cls", options.gains.class_gain.value_or(0), 0, 1000);
  require_range("dfl", options.gains.distribution_gain.value_or(0), 0, 1000);
  require_range("close_mosaic", options.close_mosaic, 0, kMaxEpochs);
  require_range("conf", options.conf, 0, 1);
  require_range("iou", options.iou.value_or(0), 0, 1);
  require_range("max_det", options.max_det.value_or(1), 1, kMaxNmsCandidates);
  check(with_strengths({}, options.augment));
}

int default_workers(int cores) { return std::clamp(cores / 2, 1, 8); }

void take_defaults(TrainOptions& options, const DetectorTraits& traits) {
  const auto fall_back = [](auto& option, auto usual) { option = option.value_or(usual); };
  fall_back(options.imgsz, traits.imgsz);
  fall_back(options.nbs, traits.nbs);
  fall_back(options.iou, traits.nms_iou);
  fall_back(options.gains.box_gain, traits.gains.box_gain);
  fall_back(options.gains.class_gain, traits.gains.class_gain);
  fall_back(options.gains.distribution_gain, traits.gains.distribution_gain);
  const AugmentOptions usual = usual_augmentation(traits);
  for_each_strength(options.augment, [&](const char* /*name*/, auto& value, auto member, const char* /*meaning*/) {
    fall_back(value, usual.*member);
  });
}

Schedule::Schedule(TrainOptions options, int64_t images, const DetectorTraits& traits)
    : options_(std::move(options)),
      augment_(with_strengths(usual_augmentation(traits), options_.augment)),
      musgd_lr_factors_(traits.musgd_lr_factors),
      batches_per_epoch_(divide_up(images, options_.batch)),
      full_accumulation_(std::max<int64_t>(std::llrint(static_cast<double>(*options_.nbs) / options_.batch), 1)) {
  if (!options_.steps && !options_.time) options_.epochs = options_.epochs.value_or(kUsualEpochs);
  const int epochs = options_.epochs.value_or(kMaxEpochs);
  batches_ = options_.steps.value_or(epochs * batches_per_epoch_);
  warmup_batches_ =
      std::llround(std::min<double>(options_.warmup_epochs, epochs - 1) * static_cast<double>(batches_per_epoch_));
  int64_t updates = divide_up(images, std::max(options_.batch, *options_.nbs)) * options_.epochs.value_or(kUsualEpochs);
  if (options_.steps) {
    // Such a run may be shorter than an epoch, so warm-up gets at most a tenth of it.
    warmup_batches_ = std::min(warmup_batches_, batches_ / 10);
    updates = batches_ / full_accumulation_;
  }
  if (!starting_weights(options_).empty()) {
    // Adam's first updates move every weight by the whole rate, which undoes what a trained network knows.
    const double usual = options_.warmup_epochs * static_cast<double>(batches_per_epoch_);
    warmup_batches_ = std::max<int64_t>(warmup_batches_, std::llround(std::min(usual, kLeastFineTuningWarmup)));
  }
  const std::string_view asked = parse_optimizer(options_.optimizer);
  options_.optimizer = asked != "auto" ? asked : updates > 10'000 ? "MuSGD" : "AdamW";
  options_.lr0 = options_.lr0.value_or(is_sgd() ? traits.sgd_lr : traits.adamw_lr);
  options_.momentum = options_.momentum.value_or(is_sgd() ? 0.937 : 0.9);
  options_.warmup_bias_lr = options_.warmup_bias_lr.value_or(asked != "auto" && is_sgd() ? 0.1 : 0);
}

DetectionLossOptions Schedule::gains() const {
  return {*options_.gains.box_gain, *options_.gains.class_gain, *options_.gains.distribution_gain};
}

int64_t Schedule::batches_done(const Position& at) const {
  return options_.steps ? at.step : at.epoch * batches_per_epoch_ + at.batch;
}

bool Schedule::validates(const Position& at) const {
  if (!options_.steps || batches_left(at) == 0) return true;
  if (options_.save_period > 0 && at.epoch % options_.save_period == 0) return true;
  // On a small data set, thousands of steps are hundreds of epochs.
  const int64_t interval = std::clamp<int64_t>(batches_ / 10, 1, 100);
  return at.step % interval < batches_per_epoch_;
}

int64_t Schedule::batches_left(const Position& at) const {
  const int64_t planned = std::max<int64_t>(batches_ - batches_done(at), 0);
  if (!options_.time || at.step == 0) return planned;
  const double in_time = (*options_.time * kSecondsPerHour / at.seconds - 1) * static_cast<double>(at.step);
  return std::llround(std::clamp(std::ceil(in_time), 0.0, static_cast<double>(planned)));
}

int Schedule::epochs(const Position& at) const {
  return at.epoch + static_cast<int>(divide_up(at.batch + batches_left(at), batches_per_epoch_));
}

bool Schedule::has_mosaic(const Position& at) const {
  // A run whose length in epochs is not the user's choice may have few, and closes mosaic for at most a tenth of them.
  const int all = epochs(at);
  return at.epoch < all - (all == options_.epochs ? options_.close_mosaic : std::min(options_.close_mosaic, all / 10));
}

bool Schedule::is_out_of_time(const Position& at) const { return time_used(at) >= 1; }

double Schedule::time_used(const Position& at) const {
  return batches_left(at) < batches_ - batches_done(at) ? at.seconds / (*options_.time * kSecondsPerHour) : 0;
}

optim::Optimizer Schedule::make_optimizer(const std::vector<Parameter>& parameters, DType dtype) const {
  const double decay = options_.weight_decay * options_.batch * static_cast<double>(full_accumulation_) / *options_.nbs;
  if (options_.optimizer == "MuSGD") {
    optim::MuSgdOptions musgd{.weight_decay = decay, .step = step_options(dtype)};
    for (const auto& [path, factor] : musgd_lr_factors_) musgd.groups.push_back({{path}, factor});
    return optim::MuSgd(parameters, musgd);
  }
  if (is_sgd()) return optim::Sgd(parameters, {.weight_decay = decay, .nesterov = true, .step = step_options(dtype)});
  return optim::AdamW(parameters, {.beta1 = *options_.momentum,
                                   .weight_decay = decay,
                                   .step = step_options(dtype),
                                   .decoupled_weight_decay = options_.optimizer == "AdamW"});
}

double Schedule::warmed(const Position& at) const {
  if (warmup_batches_ == 0) return 1;
  return std::max(static_cast<double>(batches_done(at)) / static_cast<double>(warmup_batches_), 10 * time_used(at));
}

void Schedule::schedule(optim::Optimizer& optimizer, const Position& at) const {
  const double planned = options_.steps ? static_cast<double>(at.step) / static_cast<double>(batches_)
                                        : static_cast<double>(at.epoch) / options_.epochs.value_or(kMaxEpochs);
  const double rate = (options_.cos_lr ? optim::cosine : optim::linear)(*options_.lr0, *options_.lr0 * options_.lrf,
                                                                        std::max(planned, time_used(at)));
  optimizer.set_lr(optim::linear(0, rate, warmed(at)));
  optimizer.set_lr(Role::kBias, optim::linear(*options_.warmup_bias_lr, rate, warmed(at)));
  optimizer.set_momentum(is_sgd() ? optim::linear(options_.warmup_momentum, *options_.momentum, warmed(at))
                                  : *options_.momentum);
}

int64_t Schedule::accumulation(const Position& at) const {
  return std::llrint(optim::linear(1, static_cast<double>(full_accumulation_), warmed(at)));
}

}  // namespace berth::detect
