// A training loop in the manner of Keras:
//
//   fit(model, optimizer, batches, {.epochs = 5, .loss = loss, .metrics = {accuracy()}, .validation = held_out});
#pragma once

#include "berth/train/optimizer.h"
#include "berth/train/pipeline.h"

namespace berth {

// Batches of inputs and targets. The first axis of the inputs counts the samples.
using LabelledBatches = Pipeline<std::tuple<Tensor, Tensor>>;

using Forward = std::function<Tensor(const Tensor& inputs)>;
// The mean of its result is taken, so it may give one value for the batch or one for each sample.
using Criterion = std::function<Tensor(const Tensor& outputs, const Tensor& targets)>;

struct Metric {
  std::string name;
  Criterion measure;
};

// "accuracy": how often the largest output along the last axis is at the target's index.
Metric accuracy();

// Means over the samples: "loss" and each metric, and with validation data also "val_loss" and so on.
using Logs = std::map<std::string, double>;

struct FitState {
  Module& model;
  optim::Optimizer& optimizer;
  int rank = 0;
  int epoch = 0;      // From 0.
  int64_t batch = 0;  // How many of the epoch's are done.
  int64_t batches = 0;
  Logs logs;  // Of the latest whole epoch. on_epoch may add to them.
  // A callback sets this to end training. The update and the epoch are then closed as usual, and resuming the run
  // trains on only if `epochs` was raised.
  bool stop = false;
  std::vector<Logs> history;       // Of the epochs before this one, also those before a resume from the folder.
  std::filesystem::path folder;    // Empty if the run has none.
  std::function<Logs()> validate;  // Collective. Gives "val_loss" and so on for the model as it is now.
  std::function<double(double progress)> schedule;  // The options' at first. A callback may replace it.
};

// Each may be empty. They run on the caller's thread, and what they throw leaves fit().
struct Callback {
  std::function<void(FitState&)> on_batch;
  std::function<void(FitState&)> on_epoch;  // After validation, and before the epoch's checkpoint.
  std::function<void(FitState&)> on_end;    // Not if should_stop or a signal has paused the run.
  std::function<void(FitState&)> on_start;  // After a checkpoint is restored: the time to take state from the history.
};

// The entry of the logs that says which epoch is best.
struct Monitor {
  std::string name = "val_loss";
  bool higher_is_better = false;
};

// Stops after `patience` epochs in a row that are not the best. Training ends with the best epoch's weights. It
// keeps those in the run's folder for a resume, and with no folder counts from `first_epoch`.
Callback early_stopping(int patience, const Monitor& monitor = {});
// Writes the model's state to a safetensors file after each epoch that is the best so far, on rank 0. The file
// records its score, and a resumed run replaces it only with a better one.
Callback save_best(const std::filesystem::path& path, const Monitor& monitor = {});
// Lowers the learning rate, or what the schedule gives, when the monitored entry stops improving. A run that is resumed
// from its folder goes on counting, and any other starts anew.
Callback reduce_lr_on_plateau(const optim::PlateauOptions& options = {}, const Monitor& monitor = {});

struct FitOptions {
  int epochs = 1;
  Criterion loss;
  std::vector<Metric> metrics;
  std::optional<LabelledBatches> validation;
  // The learning rate of each batch, from the part of all batches that came before it.
  std::function<double(double progress)> schedule;
  std::vector<Callback> callbacks;
  bool progress = true;  // A bar, and a line for each epoch, on standard error.
  // To go on after load_checkpoint(): the data's order and the schedule continue from there.
  int first_epoch = 0;
  bool capture = false;  // Replays the step: see capture.h.
  int accumulate = 1;    // Batches for each update, whose gradient is the mean over all their samples.

  // Gets weights/last.safetensors, weights/best.safetensors, results.csv and report.html. While fit() runs, SIGINT,
  // SIGTERM, SIGHUP and SIGUSR1 save a checkpoint before they end the process, unless the program handles them itself.
  std::filesystem::path folder;
  // Goes on from the folder's checkpoint if it has one, exactly as if the run had never stopped. Without this, such a
  // folder is a FileError. So is a run whose data has changed in its size, its fingerprint or its batches' shape.
  bool resume = false;
  std::optional<Monitor> monitor;  // Chooses the folder's best weights. By default "val_loss", or else "loss".
  double save_minutes = 5;         // Saves within an epoch once the last checkpoint is this old.
  // Asked between batches. If it says so, fit() saves a checkpoint and returns, and the run can be resumed.
  std::function<bool()> should_stop;
};

// Trains on the device of the model's parameters, and leaves the model in evaluation mode. Gives each epoch's logs. It
// waits for the device four times a second, or every 128 batches if that is sooner, and at the end of an epoch.
//
// An update whose gradient is not finite is skipped, with a warning. Eight in a row (25 with loss scaling), or all of a
// shorter run's, are an Error that names the layer.
//
// Under a DataParallel, each rank gives its own shard of the data and of the validation data, of any size. All then
// take the same steps, get the same logs and stop together, and only rank 0 prints.
std::vector<Logs> fit(Module& model, const Forward& forward, optim::Optimizer& optimizer, const LabelledBatches& data,
                      const FitOptions& options);

// One pass in evaluation mode, on this rank alone, after which the model has the mode that it had.
Logs evaluate(Module& model, const Forward& forward, const LabelledBatches& data, const Criterion& loss,
              const std::vector<Metric>& metrics = {});

// For a model that is its own forward function.
template <class Model>
std::vector<Logs> fit(Model& model, optim::Optimizer& optimizer, const LabelledBatches& data,
                      const FitOptions& options) {
  return fit(model, std::ref(model), optimizer, data, options);
}

template <class Model>
Logs evaluate(Model& model, const LabelledBatches& data, const Criterion& loss,
              const std::vector<Metric>& metrics = {}) {
  return evaluate(model, std::ref(model), data, loss, metrics);
}

}  // namespace berth
