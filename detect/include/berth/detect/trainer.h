#pragma once

#include <array>
#include <filesystem>
#include <functional>

#include "berth/detect/dataset.h"
#include "berth/detect/metrics.h"
#include "berth/detect/train_options.h"
#include "berth/placement/profiler.h"

namespace berth::detect {

using Losses = std::array<float, 3>;  // Box, class and distribution.

// What a run is about to do.
struct TrainingPlan {
  TrainOptions options;  // With every automatic choice made.
  std::filesystem::path folder;
  std::string architecture;
  int64_t parameters = 0;
  bool from_scratch = true;
  std::vector<std::string> not_loaded;  // Tensors that the weights file had in another shape.
  DType dtype = DType::kFloat32;
  std::vector<std::string> classes;
  int64_t train_images = 0;
  int64_t val_images = 0;
  std::vector<Finding> findings;
  int epochs = 0;
  int64_t batches = 0;  // In the whole run.
};

struct TrainingProgress {
  int epoch = 0;      // From 1.
  int64_t batch = 0;  // Those done in this epoch, of `batches`.
  int64_t batches = 0;
  Losses losses{};  // The epoch's means so far.
  double images_per_s = 0;
  double seconds = 0;  // Since the first batch.
  double seconds_left = 0;
};

struct EpochResult {
  TrainingProgress progress;
  TimeShares time;       // Of the training batches, without validation.
  Scores scores;         // Of the moving average of the weights, on the val split.
  bool is_best = false;  // By mAP50-95.
};

// Each is optional, and is called on the training thread.
struct TrainingCallbacks {
  std::function<void(const TrainingPlan&)> on_start;
  std::function<void(const TrainingProgress&)> on_progress;  // A few times a second at most.
  std::function<void(const EpochResult&)> on_epoch;
  std::function<void(const Profile&)> on_profile;  // Once its files are written.
};

struct TrainingResult {
  std::filesystem::path folder;
  EpochResult best;
};

// What to change if the device waited for data for over a fifth of an epoch, and for over a second. Otherwise empty.
std::string data_advice(const TimeShares& time, int workers, int cores, int imgsz);

// Trains on the current device. Writes args.yaml, results.csv, weights/best.safetensors and weights/last.safetensors
// into a new folder. On the CPU, the same options and number of threads give the same weights, whatever `workers` is.
TrainingResult train(const TrainOptions& options, const TrainingCallbacks& callbacks = {});

}  // namespace berth::detect
