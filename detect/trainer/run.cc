#include "detect/trainer/run.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "berth/detect/model_file.h"
#include "berth/host/log.h"
#include "berth/host/thread_pool.h"
#include "berth/placement/scope.h"
#include "detect/report/pictures.h"
#include "detect/trainer/epoch_results.h"
#include "host/pending_file.h"

namespace berth::detect {
namespace {

constexpr int64_t kBatchesDrawn = 3;

// Empty if there is none.
std::string describe_change(std::string_view split, const SplitFingerprint& before, const SplitFingerprint& now) {
  if (before == now) return {};
  if (before.images == now.images && before.boxes == now.boxes) {
    return fmt::format(" The {} split has as many images and boxes, but not the same ones.", split);
  }
  return fmt::format(" The {} split had {} images with {} boxes, and now has {} with {}.", split, before.images,
                     before.boxes, now.images, now.boxes);
}

TrainingTask::Facts facts_of(const TrainingPlan& plan) {
  const TrainOptions& options = plan.options;
  std::string origin = plan.from_scratch ? "from scratch" : "from " + starting_weights(options);
  if (!plan.frozen.empty()) origin += fmt::format(", with {} layers frozen", plan.frozen.size());
  return {{"Model", fmt::format("{}, {} parameters, {}", plan.architecture, plan.parameters, origin)},
          {"Data", options.data},
          {"Images", fmt::format("{} to train on and {} to validate on, at {} pixels", plan.train_images,
                                 plan.val_images, *options.imgsz)},
          {"Optimizer", fmt::format("{} from a rate of {:.4g}, in batches of {}, with seed {}", options.optimizer,
                                    *options.lr0, options.batch, options.seed)}};
}

CacheBudget::Run cache_needs(const TrainingPlan& plan, const AugmentOptions& augment, int imgsz, int ranks,
                             std::function<size_t()> step_bytes) {
  const TrainOptions& options = plan.options;
  // One more batch than the loader makes ahead is being trained on.
  const int64_t batches = LoaderOptions{.workers = *options.workers}.depth() + 1;
  return {.cache = options.cache,
          .images = plan.train_images + plan.val_images,
          .image_bytes = int64_t{imgsz} * imgsz * 3,
          .under_way = batches * options.batch / ranks,
          .mixes_images = !options.rect && augment.mosaic + augment.mixup + augment.cutmix > 0,
          .step_bytes = std::move(step_bytes)};
}

}  // namespace

Run::Run(TrainingPlan plan, const Schedule& schedule, const Model& model, Dataset dataset,
         const TrainingCallbacks& callbacks, const World& world, std::function<size_t()> step_bytes)
    : plan_(std::move(plan)),
      schedule_(schedule),
      options_(schedule.options()),
      model_(model),
      callbacks_(callbacks),
      world_(world),
      state_{.batch_size = options_.batch,
             .train = SplitFingerprint::of(dataset.images(Split::kTrain)),
             .val = SplitFingerprint::of(dataset.images(Split::kVal))},
      cache_(cache_needs(plan_, schedule.augment(), *model.imgsz, world.size(), std::move(step_bytes)), world),
      train_(std::move(dataset.images(Split::kTrain)),
             {.imgsz = *model.imgsz,
              .augment = schedule.augment(),
              .cache_bytes = cache_.bytes(),
              .rect = options_.rect,
              .multi_scale = options_.multi_scale,
              .stride = model.detector->stride(),
              .keep_recent = cache_.keeps_recent()},
             world),
      val_(std::move(dataset.images(Split::kVal)), {.imgsz = *model.imgsz,
                                                    .batch_size = options_.batch,
                                                    .stride = model.detector->stride(),
                                                    .margin = kValidationMargin,
                                                    .cache_bytes = cache_.bytes_after(train_),
                                                    .stretch = model.detector->traits().stretches,
                                                    .shard = world.rank(),
                                                    .shards = world.size()}),
      optimizer_(schedule.make_optimizer(model.detector->parameters(), plan_.dtype)),
      parallel_(world, *model.detector, optimizer_),
      step_(*model.detector, optimizer_,
            {.dtype = plan_.dtype, .gains = schedule.gains(), .capture = options_.capture}),
      loop_(*this, *model.detector, optimizer_, loop_options()) {
  cache_.use(train_, val_);
}

LoopOptions Run::loop_options() const {
  return {.loss_names = plan_.loss_names,
          .non_finite_losses = LossMeter::NonFinite::kSkipRow,
          .dtype = plan_.dtype,
          .divergence_advice = plan_.dtype == DType::kFloat32 ? "Try a lower lr0" : "Try a lower lr0, or amp=false",
          .patience = options_.val ? options_.patience : 0,
          .should_stop = [this] { return should_stop(); },
          .save_minutes = options_.save_minutes,
          .save_period = options_.save_period,
          .best_is_average = true,
          .model_metadata = model_metadata(model_),
          .profile = options_.profile,
          .on_profile = callbacks_.on_profile};
}

TrainingResult Run::carry_out(const RunFolder* folder) {
  require_same_run();
  const StopReason ending = loop_.run(folder);
  const LoopState& loop = loop_.state();
  TrainingResult result{plan_.folder, {}, ending, loop.position.epoch, loop.position.seconds, step_.stats()};
  if (loop.best() == nullptr) return result;
  result.best = to_result(*loop.best());
  result.best.scores = state_.best.scores;
  result.best.is_best = true;
  return result;
}

void Run::require_same_run() const {
  const std::array splits{state_.train, state_.val};
  const std::array<int64_t, 4> course{options_.batch, *options_.imgsz, *options_.nbs,
                                      static_cast<int64_t>(options_.seed)};
  const bool has_same_data = world_.gather(splits)[0] == splits;
  const bool has_same_course = world_.gather(course)[0] == course;
  if (!has_same_data) {
    throw FileError(fmt::format("{} does not hold the images and labels here that it does for rank 0", options_.data));
  }
  if (!has_same_course)
    throw InvalidArgument("its batch, imgsz, nbs or seed is not rank 0's; expected one command line");
}

void Run::on_start() {
  const Position& at = loop_.state().position;
  plan_.folder = loop_.folder();
  plan_.epochs = schedule_.epochs(at);
  plan_.batches = at.step + schedule_.batches_left(at);
  plan_.epochs_done = at.epoch;
  plan_.batches_done = at.batch;
  if (callbacks_.on_start) callbacks_.on_start(plan_);
  loop_.write([path = plan_.folder / "args.yaml",
               text = fmt::format("{}device: \"{}\"\n", to_yaml(plan_.options), current_device().name())] {
    replace_file(path, text);
  });
}

Loader<TrainingBatch> Run::batches_from(const Position& at) const {
  return train_.epoch({.seed = options_.seed,
                       .epoch = static_cast<uint32_t>(at.epoch),
                       .batch_size = options_.batch,
                       .workers = *options_.workers,
                       .mosaic = schedule_.has_mosaic(at),
                       .first_batch = at.batch,
                       .shard = world_.rank(),
                       .shards = world_.size(),
                       .on_device = current_device().type() != "CPU"});
}

void Run::begin_batches(const Position& at) {
  model_.detector->begin_epoch(at.epoch, schedule_.epochs(at));
  batches_.emplace(batches_from(at));
}

void Run::end_batches() {
  // A run that is stopped, or out of time, has no use for the batch that it sent ahead.
  prefetcher_.take();
  batches_.reset();
}

void Run::prefetch(int64_t step) {
  const TrainingBatch batch = batches_->next().value();
  if (options_.plots && step < kBatchesDrawn) {
    loop_.write([path = plan_.folder / training_picture_name(step), batch = batch, classes = plan_.classes]() mutable {
      const SerialScope leave_the_pool_to_training;
      compose_on_host(batch);
      replace_picture(path, draw_training_batch(batch, classes));
    });
  }
  prefetcher_.start(batch);
}

Run::Batch Run::learn(const Position& at, bool updates) {
  if (!prefetcher_.is_under_way()) prefetch(at.step);
  const DeviceBatch shard = prefetcher_.take();
  if (loop_.batches_left_in_epoch() > 1 && current_device().has_side_stream()) prefetch(at.step + 1);
  const int64_t images = std::min<int64_t>(options_.batch, train_.size() - at.batch * options_.batch);
  schedule_.schedule(optimizer_, at);
  parallel_.weigh(shard.images.size(0), images);
  return {.losses = step_(shard, images, updates), .samples = images};
}

Tensor Run::repeat(const Position& at) {
  const DeviceBatch shard = upload(batches_from(at).next().value(), plan_.dtype);
  return accumulate_gradients(*model_.detector, optimizer_, shard, schedule_.gains());
}

void Run::on_progress(const LoopProgress& now) {
  if (callbacks_.on_progress) callbacks_.on_progress(to_progress(now));
}

std::optional<Validation> Run::score(const Detector* other) {
  const NmsOptions nms{.conf = options_.conf, .iou = options_.iou, .max_det = *options_.max_det, .multi_label = true};
  const ValidationOptions options{.inference = {.nms = nms, .dtype = plan_.dtype, .workers = *options_.workers},
                                  .gains = schedule_.gains(),
                                  .should_stop = [this] { return should_stop(); }};
  model_.detector->set_training(false);
  if (other == nullptr) optimizer_.swap_average();
  Validation result = evaluate(other != nullptr ? *other : *model_.detector, val_, options, world_);
  if (other == nullptr) optimizer_.swap_average();
  if (result.scores.all.images < plan_.val_images) return std::nullopt;
  return result;
}

bool Run::validate() {
  if (!options_.val && schedule_.batches_left(loop_.state().position) > 0) return true;
  validation_ = score();
  return validation_.has_value();
}

Run::Results Run::results(const EpochRecord& record) {
  const double best = state_.best.scores.all.map50_95;
  const bool is_scored = validation_.has_value();
  if (!is_scored) {
    validation_.emplace().scores.classes.resize(plan_.classes.size());
    validation_->losses.assign(plan_.loss_names.size(), NAN);
  }
  latest_ = {.progress = to_progress(record.progress),
             .time = record.time,
             .scores = validation_->scores,
             // Until something is found, the later epoch is the better one, and patience is not tried.
             .is_best = validation_->scores.all.map50_95 > best || best == 0,
             .val_losses = validation_->losses,
             .rates = {optimizer_.lr(Role::kWeight), optimizer_.lr(Role::kNormScale), optimizer_.lr(Role::kBias)}};
  if (!is_scored) latest_.scores.all = {.map50 = NAN, .map50_95 = NAN, .precision = NAN, .recall = NAN};
  if (latest_.is_best) state_.best = std::move(*validation_);
  validation_.reset();
  return {columns_of(latest_, plan_.loss_names), latest_.is_best};
}

void Run::on_epoch(const EpochRecord& /*record*/) {
  // The first epoch after a resumption may be only the end of one.
  if (latest_.progress.epoch > plan_.epochs_done + (plan_.batches_done > 0 ? 1 : 0)) cache_.drop_claim();
  if (callbacks_.on_scores) callbacks_.on_scores(latest_);
  if (callbacks_.on_epoch) {
    loop_.wait_for_files();
    callbacks_.on_epoch(latest_);
  }
  advise(latest_);
}

void Run::advise(const EpochResult& epoch) {
  // The epoch that fills the cache says nothing about the later ones.
  if (has_advised_ || (train_.cached() && epoch.progress.epoch == plan_.epochs_done + 1)) return;
  const std::string advice = data_advice(epoch.time, *options_.workers, world_.cores(), *model_.imgsz);
  has_advised_ = !advice.empty();
  if (has_advised_) log(LogLevel::kWarning, advice);
}

std::function<Metadata()> Run::save() const {
  return [options = options_, state = state_] { return to_metadata(options, state); };
}

LoopState Run::restore(const Metadata& metadata) {
  SavedRun run = parse_run(metadata);
  const RunState& saved = run.state;
  const std::string change =
      describe_change("train", saved.train, state_.train) + describe_change("val", saved.val, state_.val);
  if (!change.empty()) {
    const std::string text = fmt::format("the data in {} has changed since the checkpoint.{}", options_.data, change);
    if (!options_.allow_changed_data) throw FileError(text + " Pass allow_changed_data=true to go on with it");
    log(LogLevel::kWarning, text);
  }
  state_.best = saved.best;
  const auto scoring = [](const TrainOptions& o) { return std::tie(o.imgsz, o.conf, o.iou, o.max_det, o.nms); };
  scoring_changed_ = run.lacks_scores || saved.val != state_.val || scoring(run.options) != scoring(options_);
  // Rounded up, so that a position inside an epoch stays there.
  int64_t& batch = run.loop.position.batch;
  batch = std::min((batch * saved.batch_size + options_.batch - 1) / options_.batch, schedule_.batches_per_epoch());
  return std::move(run.loop);
}

// Later epochs are compared with the best one, so its weights must be scored as they will be.
void Run::restore_best(bool is_lost) {
  if (!is_lost && !scoring_changed_) return;
  // A checkpoint that ended the best epoch has those weights, while the file may still be an earlier epoch's.
  const LoopState& loop = loop_.state();
  const bool has_them = loop.position.batch == 0 && loop.position.epoch == loop.best_epoch;
  const Model best = is_lost || has_them ? Model() : load_model(RunFolder::best_in(plan_.folder));
  if (best.detector) best.detector->prefer_nms_free(!options_.nms);
  std::optional<Validation> now = score(best.detector.get());
  if (!now) throw Error("stopped before the run was resumed");
  state_.best = std::move(*now);
}

std::function<void()> Run::report(const Facts& facts) const {
  if (!options_.plots) return {};
  Facts all = facts_of(plan_);
  all.insert(all.begin(), facts.front());
  all.insert(all.end(), facts.begin() + 1, facts.end());
  return [plan = plan_, loop = loop_.state(), best = state_.best, images = val_.images(), all] {
    const SerialScope leave_the_pool_to_training;
    std::vector<EpochResult> history(loop.history.size());
    std::ranges::transform(loop.history, history.begin(), to_result);
    const std::string title = fmt::format("Training of {}: {}", plan.architecture, plan.folder.filename().string());
    write_report(plan.folder, {.title = title,
                               .facts = all,
                               .classes = plan.classes,
                               .images = images,
                               .validation = best,
                               .history = history,
                               .best_epoch = loop.best_epoch,
                               .loss_names = plan.loss_names,
                               .time = loop.time,
                               .findings = plan.findings});
  };
}

}  // namespace berth::detect
