#include "berth/detect/trainer.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "berth/allocator/allocator.h"
#include "berth/detect/estimate.h"
#include "berth/detect/run_folder.h"
#include "berth/host/log.h"
#include "berth/placement/scope.h"
#include "detect/data/listing.h"
#include "detect/trainer/moved_data.h"
#include "detect/trainer/run.h"
#include "detect/weights/starting_weights.h"
#include "host/require_range.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

// What a resumed run goes on from.
struct Resumption {
  fs::path checkpoint;
  SavedRun saved;
  const RunFolder* home = nullptr;  // The checkpoint's folder, if the run stays there.
};

// Numbered as in `known_classes`, if those are the same ones.
Dataset training_set(const TrainOptions& options, const std::vector<std::string>& known_classes,
                     const TrainingCallbacks& callbacks) {
  Dataset dataset = read_dataset(options.data, {.splits = {Split::kTrain, Split::kVal},
                                                .strict = options.strict,
                                                .val_data = options.val_data,
                                                .on_progress = callbacks.on_scan,
                                                .single_class = options.single_cls});

  if (std::is_permutation(known_classes.begin(), known_classes.end(), dataset.classes.begin(), dataset.classes.end())) {
    match_classes(dataset, known_classes);
  }
  keep_classes(dataset, options.classes);
  if (options.single_cls) merge_classes(dataset);

  std::vector<LabelledImage> all = std::exchange(dataset.images(Split::kTrain), {});
  const auto count = static_cast<double>(all.size());
  const double wanted = options.fraction > 1 ? std::min(options.fraction, count) : options.fraction * count;
  for (const int64_t i : spread_over(std::ssize(all), std::max<int64_t>(std::llround(wanted), 1))) {
    dataset.images(Split::kTrain).push_back(std::move(all[i]));
  }
  return dataset;
}

// Freezes the layers that the option names, and gives their paths.
std::vector<std::string> freeze_layers(Detector& detector, const std::string& option) {
  const std::vector<std::string> layers = detector.traits().layers;
  const std::vector<std::string> items = split_list(option);
  const bool is_count = items.size() == 1 && items[0] == option;
  std::vector<std::string> frozen;
  for (const std::string& item : items) {
    int64_t number = 0;
    if (std::from_chars(item.data(), item.data() + item.size(), number).ptr == item.data() + item.size()) {
      require_range("freeze", static_cast<double>(number), 0, static_cast<double>(layers.size()) - 1);
      for (int64_t i = is_count ? 0 : number; i < (is_count ? number : number + 1); ++i) {
        // Some layers, such as an upsampling, have no module.
        if (detector.has(frozen.emplace_back(layers[i]))) detector.freeze(layers[i]);
      }
    } else if (const std::string path = detector.has(item) ? item : "model." + item; detector.has(path)) {
      detector.freeze(frozen.emplace_back(path));
    } else {
      throw InvalidArgument(fmt::format("freeze has '{}', expected a number or a part of {}, whose layers are {} to {}",
                                        item, detector.architecture(), layers.front(), layers.back()));
    }
  }
  return frozen;
}

// Makes the network to train, and describes it in `plan`.
std::unique_ptr<Detector> starting_detector(const std::optional<StartingWeights>& start, const Resumption* resumption,
                                            TrainingPlan& plan) {
  const TrainOptions& options = plan.options;
  seed_weights(options.seed);
  plan.from_scratch = starting_weights(options).empty();
  FineTuningStart made =
      resumption ? FineTuningStart{make_detector(resumption->saved.architecture, static_cast<int>(plan.classes.size()))}
                 : start->detector_for(plan.classes);
  std::unique_ptr<Detector> detector = std::move(made.detector);
  detector->prefer_nms_free(!options.nms);
  plan.not_loaded = made.not_loaded;
  plan.new_classes = made.new_classes;
  plan.frozen = freeze_layers(*detector, options.freeze);
  plan.architecture = detector->architecture();
  plan.loss_names = detector->traits().loss_names;
  bool learns = false;
  for (const Parameter& parameter : detector->parameters()) {
    if (parameter.role != Role::kStatistic) plan.parameters += parameter.value.numel();
    learns = learns || parameter.value.requires_grad();
  }
  if (!learns) throw InvalidArgument(fmt::format("freeze={} leaves nothing to train", options.freeze));
  return detector;
}

// For steps in which every mosaic is of the densest image. Validation takes less.
StepShape largest_step(const TrainingPlan& plan, int64_t densest) {
  const bool adam = parse_optimizer(plan.options.optimizer) != "SGD";
  const auto largest = static_cast<int>(*plan.options.imgsz * (1 + plan.options.multi_scale));
  return {plan.architecture, static_cast<int>(plan.classes.size()), std::min(largest, kMaxImgsz), plan.dtype, adam,
          4 * densest};
}

// The largest batch up to `most` that trains without recomputing.
int batch_that_fits(const TrainingPlan& plan, int64_t densest, int most) {
  const Device device = current_device();
  return MemoryEstimator(device, largest_step(plan, densest)).max_batch(device.allocator().stats().limit, most);
}

int largest_shard(int batch, const World& world) { return (batch + world.size() - 1) / world.size(); }

fs::path checkpoint_in(const fs::path& path) { return is_folder(path) ? RunFolder::checkpoint_in(path) : path; }

// Points an option that still has the run's own path to where that data set was moved. Resuming then checks that it is
// the same one.
void follow_moved_data(const char* name, std::string& path, const std::string& saved, const fs::path& checkpoint) {
  if (path.empty() || path != saved || !is_missing(path)) return;
  const std::optional<fs::path> moved = find_moved_data(path, checkpoint.parent_path() / ".");
  if (!moved) {
    throw FileError(
        fmt::format("{}: the run's data set is no longer there. Give its new place as {}=PATH", path, name));
  }
  log(LogLevel::kInfo, fmt::format("the run's data set is no longer at {}, so {} is read", path, moved->string()));
  path = *moved;
}

TrainingResult plan_and_run(const TrainOptions& options, const Resumption* resumption,
                            const TrainingCallbacks& callbacks, const World& world) {
  check(options);
  if (options.batch != kAutoBatch && options.batch < world.size()) {
    throw InvalidArgument(
        fmt::format("batch is {}, expected at least one image for each of the {} ranks, which share it", options.batch,
                    world.size()));
  }
  TrainingPlan plan{
      .options = options,
      .dtype = options.amp ? parse_amp_dtype(options.amp_dtype).value_or(compute_dtype(true)) : DType::kFloat32};
  std::optional<StartingWeights> start;
  if (!resumption) start.emplace(options.model, starting_weights(options));
  Model model = resumption ? Model{.classes = resumption->saved.classes}
                           : Model{.classes = start->classes(), .imgsz = start->imgsz()};
  Dataset dataset = training_set(options, model.classes, callbacks);
  if (resumption && dataset.classes != model.classes) {
    throw FileError(fmt::format("{} has other classes than the run's {}. Give the checkpoint as model= to fine-tune it",
                                options.data, model.classes.size()));
  }
  plan.classes = model.classes = dataset.classes;
  model.class_ids = dataset.class_ids(Split::kTrain);
  const int max_det = default_max_det(dataset.images(Split::kTrain));
  model.max_det = max_det > kValidationNms.max_det ? std::optional(max_det) : std::nullopt;
  plan.findings = dataset.findings;
  plan.train_images = std::ssize(dataset.images(Split::kTrain));
  plan.val_images = std::ssize(dataset.images(Split::kVal));
  model.detector = starting_detector(start, resumption, plan);
  start.reset();

  const DetectorTraits traits = model.detector->traits();
  if (!options.imgsz) plan.options.imgsz = model.imgsz;
  take_defaults(plan.options, traits);
  plan.options.imgsz = model.imgsz = usable_imgsz(*model.detector, *plan.options.imgsz);
  // So that the run can be resumed from any working directory.
  for (std::string* path : {&plan.options.data, &plan.options.val_data}) {
    if (!path->empty()) *path = fs::absolute(*path);
  }
  int64_t densest = 0;
  for (const LabelledImage& image : dataset.images(Split::kTrain)) {
    densest = std::max(densest, std::ssize(image.labels));
  }
  if (options.batch == kAutoBatch) {
    const int most = static_cast<int>(std::min<int64_t>(*plan.options.nbs, plan.train_images));
    const std::vector<int> shards = world.gather(batch_that_fits(plan, densest, largest_shard(most, world)));
    plan.options.batch = std::max(*std::min_element(shards.begin(), shards.end()), 1) * world.size();
  }
  if (!options.max_det) plan.options.max_det = default_max_det(dataset.images(Split::kVal));
  if (!options.workers) plan.options.workers = default_workers(world.cores());
  const Schedule schedule(plan.options, plan.train_images, traits);
  plan.options = schedule.options();

  try {
    std::optional<RunFolder> new_folder;  // It stays locked until the run has written its last file.
    Run run(plan, schedule, model, std::move(dataset), callbacks, world, [&] {
      const MemoryEstimator estimator(current_device(), largest_step(plan, densest));
      return estimator.peak_bytes(largest_shard(plan.options.batch, world));
    });
    if (resumption) run.resume_from(resumption->checkpoint);
    if (world.rank() > 0) return run.carry_out(nullptr);
    if (resumption && resumption->home) return run.carry_out(resumption->home);
    return run.carry_out(&new_folder.emplace(make_run_folder(options.project, options.name, options.exist_ok)));
  } catch (const OutOfMemory& error) {
    const int shard = largest_shard(plan.options.batch, world);
    const int fits = batch_that_fits(plan, densest, shard);
    if (fits == shard) throw;  // The limit is not the cause.
    throw OutOfMemory(fmt::format("{}\n  {}", error.what(),
                                  fits > 0 ? fmt::format("batch={} fits.", fits * world.size())
                                           : "No batch fits without recomputing; use a smaller imgsz or model."));
  }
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

TrainingResult train(const TrainOptions& options, const TrainingCallbacks& callbacks, const World& world) {
  return plan_and_run(options, nullptr, callbacks, world);
}

TrainOptions saved_options(const fs::path& checkpoint) {
  const fs::path file = checkpoint_in(checkpoint);
  TrainOptions options = read_run(file).options;
  if (const std::optional<fs::path> folder = RunFolder::containing(file)) {
    options.project = folder->parent_path();
    options.name = folder->filename();
  }
  // Each of these permissions was given for one start.
  options.exist_ok = options.allow_changed_data = false;
  return options;
}

TrainingResult resume(const fs::path& checkpoint, const std::optional<TrainOptions>& edited,
                      const TrainingCallbacks& callbacks, const World& world) {
  const fs::path file = checkpoint_in(checkpoint);
  TrainOptions options = edited ? *edited : saved_options(file);
  const fs::path folder = fs::path(options.project) / options.name;
  std::optional<RunFolder> home;
  if (world.rank() == 0 && RunFolder::is_home_of(folder, file)) home.emplace(folder);
  const Resumption resumption{file, read_run(file), home ? &*home : nullptr};

  // What was chosen automatically stays chosen, so the first command line can be given again.
  const TrainOptions& saved = resumption.saved.options;
  if (options.batch == kAutoBatch) options.batch = saved.batch;
  if (!options.max_det) options.max_det = saved.max_det;
  options.optimizer =
      parse_optimizer(options.optimizer) == "auto" ? saved.optimizer : parse_optimizer(options.optimizer);
  for (const auto& [name, field] : {std::pair{"model", &TrainOptions::model},
                                    {"freeze", &TrainOptions::freeze},
                                    {"optimizer", &TrainOptions::optimizer}}) {
    if (options.*field == saved.*field) continue;
    throw InvalidArgument(fmt::format(
        "{} is '{}', and cannot change from the run's '{}'. Give the checkpoint as model= to start a new run from it",
        name, options.*field, saved.*field));
  }
  follow_moved_data("data", options.data, saved.data, file);
  follow_moved_data("val_data", options.val_data, saved.val_data, file);
  return plan_and_run(options, &resumption, callbacks, world);
}

}  // namespace berth::detect
