#include "berth/detect/trainer.h"

#include <fmt/core.h>

#include <chrono>
#include <cmath>
#include <utility>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/detect/estimate.h"
#include "berth/detect/inference.h"
#include "berth/detect/run_folder.h"
#include "berth/detect/step.h"
#include "berth/kernels/thread_pool.h"
#include "berth/placement/log.h"
#include "berth/placement/scope.h"
#include "recipe.h"
#include "run_record.h"

namespace berth::detect {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// Makes the network to train, and notes in `plan` where its weights came from.
std::unique_ptr<Detector> starting_detector(const Model& start, Dataset& dataset, TrainingPlan& plan) {
  if (std::is_permutation(start.classes.begin(), start.classes.end(), dataset.classes.begin(), dataset.classes.end())) {
    match_classes(dataset, start.classes);
  }
  seed_weights(plan.options.seed);
  auto detector = make_detector(start.detector ? start.detector->architecture() : plan.options.model,
                                static_cast<int>(dataset.classes.size()));
  plan.from_scratch = !start.detector;
  if (start.detector) plan.not_loaded = detector->load_state_dict(start.detector->state_dict(), false);
  plan.architecture = detector->architecture();
  for (const Parameter& parameter : detector->parameters()) {
    if (parameter.role != Role::kStatistic) plan.parameters += parameter.value.numel();
  }
  return detector;
}

// The largest batch up to `most` that trains without recomputing, even if every mosaic is of the densest image.
// Validation takes less.
int batch_that_fits(const TrainingPlan& plan, int64_t densest, int most) {
  const Device device = current_device();
  const bool adam = parse_optimizer(plan.options.optimizer) != "SGD";
  const MemoryEstimator estimator(device, {plan.architecture, static_cast<int>(plan.classes.size()),
                                           *plan.options.imgsz, plan.dtype, adam, 4 * densest});
  return estimator.max_batch(device.allocator().stats().limit, most);
}

// Profiles up to 100 of an epoch's batches. The first, which chooses kernels and maps memory, counts only if it is
// alone.
class EpochProfile {
 public:
  EpochProfile(int64_t batches, std::filesystem::path folder, std::function<void(const Profile&)> report)
      : left_(std::min<int64_t>(batches, 101)), folder_(std::move(folder)), report_(std::move(report)) {
    if (batches == 1) profiler_.emplace();
  }

  void end_batch() {
    if (left_ == 0) return;
    if (profiler_) {
      profiler_->step();
    } else {
      profiler_.emplace();
    }
    if (--left_ > 0) return;
    const Profile profile = profiler_->stop();
    profile.save(folder_);
    if (report_) report_(profile);
  }

 private:
  int64_t left_;
  std::filesystem::path folder_;
  std::function<void(const Profile&)> report_;
  std::optional<Profiler> profiler_;
};

// The batches of a run, epoch by epoch.
class Loop {
 public:
  Loop(const Recipe& recipe, const Detector& detector, TrainingData data, DType dtype)
      : recipe_(recipe),
        detector_(detector),
        data_(std::move(data)),
        dtype_(dtype),
        optimizer_(recipe.make_optimizer(detector.parameters(), dtype)) {}

  const optim::Optimizer& optimizer() const { return optimizer_; }
  bool caches_images() const { return data_.cached(); }
  double seconds() const { return seconds_since(start_); }

  EpochResult run_epoch(int epoch, const TrainingCallbacks& callbacks, const std::filesystem::path& folder) {
    const TrainOptions& options = recipe_.options();
    const auto& report = callbacks.on_progress;
    TimeMeter meter(current_device());
    const auto epoch_start = Clock::now();
    auto last_report = epoch_start;
    auto batches = data_.epoch({.seed = options.seed,
                                .epoch = static_cast<uint32_t>(epoch),
                                .batch_size = options.batch,
                                .workers = *options.workers,
                                .mosaic = recipe_.has_mosaic(epoch)});
    TrainingProgress progress{.epoch = epoch + 1, .batches = std::min(batches.size(), recipe_.batches() - done_)};
    Tensor loss_sums = zeros({3});
    int64_t images = 0;
    EpochProfile profile(options.profile && epoch == 0 ? progress.batches : 0, folder, callbacks.on_profile);
    while (progress.batch < progress.batches) {
      const TrainingBatch batch = batches.next().value();
      loss_sums = loss_sums + learn_from(batch);
      images += batch.size;
      profile.end_batch();
      // Reading the losses waits for the device, so it is done rarely.
      if (++progress.batch < progress.batches && (!report || seconds_since(last_report) < 0.25)) continue;
      const std::vector<float> means = (loss_sums * (1 / static_cast<float>(progress.batch))).to_vector();
      std::copy(means.begin(), means.end(), progress.losses.begin());
      progress.images_per_s = static_cast<double>(images) / seconds_since(epoch_start);
      progress.seconds = seconds();
      progress.seconds_left =
          progress.seconds * static_cast<double>(recipe_.batches() - done_) / static_cast<double>(done_);
      if (report) report(progress);
      last_report = Clock::now();
    }
    check_for_divergence(progress.epoch);
    return {progress, meter.shares()};
  }

 private:
  Tensor learn_from(const TrainingBatch& batch) {
    recipe_.schedule(optimizer_, done_);
    Tensor losses = accumulate_gradients(detector_, optimizer_, upload(batch, dtype_), recipe_.options().gains);
    if (++accumulated_ >= recipe_.accumulation(done_) || done_ + 1 == recipe_.batches()) {
      optimizer_.step();
      optimizer_.zero_grad();
      accumulated_ = 0;
    } else {
      optimizer_.accumulate();
    }
    // A GPU's libraries have now loaded their kernels, and this counts them against the memory limit.
    if (!std::exchange(has_stepped_, true)) losses.device().synchronize();
    ++done_;
    return losses;
  }

  void check_for_divergence(int epoch) {
    // Loss scaling finds its scale by skipping steps, at most this many in a row.
    constexpr int kMostSkipped = 24;
    const UpdateState now = optimizer_.state();
    const int skipped = now.skipped_steps - std::exchange(skipped_steps_, now.skipped_steps);
    if (now.skipped_in_a_row > kMostSkipped) {
      throw Error(
          fmt::format("training diverged: by epoch {}, the gradients of {} updates in a row were not finite. "
                      "Try a lower lr0, or amp=false",
                      epoch, now.skipped_in_a_row));
    }
    if (skipped > 0 && dtype_ != DType::kFloat16) {
      log(LogLevel::kWarning,
          fmt::format("epoch {} skipped {} updates whose gradients were not finite", epoch, skipped));
    }
  }

  const Recipe& recipe_;
  const Detector& detector_;
  TrainingData data_;
  DType dtype_;
  optim::Optimizer optimizer_;
  Clock::time_point start_ = Clock::now();
  int64_t done_ = 0;
  int64_t accumulated_ = 0;
  bool has_stepped_ = false;
  int skipped_steps_ = 0;
};

// Carries out a plan that lacks only its folder.
TrainingResult run(TrainingPlan plan, const Recipe& recipe, const Model& model, Dataset dataset,
                   const TrainingCallbacks& callbacks) {
  const TrainOptions& options = recipe.options();
  Detector& detector = *model.detector;
  const EvaluationData val(
      std::move(dataset.images(Split::kVal)),
      {.imgsz = *model.imgsz, .batch_size = options.batch, .stride = detector.stride(), .margin = kValidationMargin});
  Loop loop(recipe, detector,
            TrainingData(std::move(dataset.images(Split::kTrain)), {.imgsz = *model.imgsz, .augment = options.augment}),
            plan.dtype);

  plan.folder = make_run_folder(options.project, options.name, options.exist_ok);
  const std::filesystem::path weights = make_run_folder(plan.folder, "weights", true);
  start_record(plan, current_device());
  if (callbacks.on_start) callbacks.on_start(plan);

  TrainingResult result{plan.folder};
  std::string advice;
  for (int epoch = 0; epoch < plan.epochs; ++epoch) {
    detector.set_training(true);
    EpochResult outcome = loop.run_epoch(epoch, callbacks, plan.folder);
    detector.set_training(false);
    loop.optimizer().swap_average();
    save_model(weights / "last.safetensors", model);
    outcome.scores = validate(detector, val, {.nms = kValidationNms, .dtype = plan.dtype, .workers = *options.workers});
    outcome.progress.seconds = loop.seconds();
    outcome.is_best = outcome.scores.all.map50_95 >= result.best.scores.all.map50_95;
    if (outcome.is_best) {
      save_model(weights / "best.safetensors", model);
      result.best = outcome;
    }
    loop.optimizer().swap_average();
    record_epoch(plan.folder, outcome, loop.optimizer());
    if (callbacks.on_epoch) callbacks.on_epoch(outcome);
    // The epoch that fills the cache says nothing about the later ones.
    if (advice.empty() && (epoch > 0 || !loop.caches_images())) {
      advice = data_advice(outcome.time, *options.workers, available_cores(), *model.imgsz);
      if (!advice.empty()) log(LogLevel::kWarning, advice);
    }
  }
  return result;
}

}  // namespace

std::string data_advice(const TimeShares& time, int workers, int cores, int imgsz) {
  if (time.waiting_for_data <= 0.2 || time.waiting_for_data * time.seconds <= 1) return {};
  // Loading took about the whole epoch, and must fit into the rest of it. One core is left for issuing ops.
  const double enough = std::max(workers, 1) / std::max(1 - time.waiting_for_data, 0.01);
  const int better = std::min(static_cast<int>(std::ceil(enough)), std::max(cores - 1, 1));
  return fmt::format(
      "data is the bottleneck: the device waited for it for {:.0f}% of the epoch. {}, keep the images on a local disk, "
      "or store them as JPEGs of about {} pixels",
      100 * time.waiting_for_data,
      better > workers ? fmt::format("Raise workers={} to {}", workers, better)
                       : fmt::format("Give the job more than its {} core{}", cores, cores == 1 ? "" : "s"),
      imgsz);
}

TrainingResult train(const TrainOptions& options, const TrainingCallbacks& callbacks) {
  check(options);
  TrainingPlan plan{.options = options, .dtype = compute_dtype(options.amp)};
  Model model = weights_of(options.model);
  Dataset dataset = read_dataset(options.data, {.splits = {Split::kTrain, Split::kVal}, .strict = options.strict});
  model.detector = starting_detector(model, dataset, plan);
  plan.options.imgsz = model.imgsz = usable_imgsz(*model.detector, options.imgsz.value_or(model.imgsz.value_or(640)));
  plan.classes = model.classes = dataset.classes;
  plan.findings = dataset.findings;
  plan.train_images = std::ssize(dataset.images(Split::kTrain));
  plan.val_images = std::ssize(dataset.images(Split::kVal));

  int64_t densest = 0;
  for (const LabelledImage& image : dataset.images(Split::kTrain)) {
    densest = std::max(densest, std::ssize(image.labels));
  }
  if (options.batch == kAutoBatch) {
    const int most = static_cast<int>(std::min<int64_t>(options.nbs, plan.train_images));
    plan.options.batch = std::max(batch_that_fits(plan, densest, most), 1);
  }
  const Recipe recipe(plan.options, plan.train_images, model.detector->class_count());
  plan.options = recipe.options();
  plan.epochs = recipe.epochs();
  plan.batches = recipe.batches();

  try {
    return run(plan, recipe, model, std::move(dataset), callbacks);
  } catch (const OutOfMemory& error) {
    const int fits = batch_that_fits(plan, densest, plan.options.batch);
    if (fits == plan.options.batch) throw;  // The limit is not the cause.
    throw OutOfMemory(fmt::format("{}\n  {}", error.what(),
                                  fits > 0 ? fmt::format("batch={} fits.", fits)
                                           : "No batch fits without recomputing; use a smaller imgsz or model."));
  }
}

}  // namespace berth::detect
