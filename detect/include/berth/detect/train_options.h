#pragma once

#include <optional>
#include <string>

#include "berth/core/ops/vision.h"
#include "berth/detect/augment.h"

namespace berth::detect {

// Ultralytics' names and defaults. for_each_option() says what each means.
struct TrainOptions {
  std::string data;
  std::string model = "yolov8n";
  std::optional<int> epochs;
  std::optional<int64_t> steps;
  std::optional<int> imgsz;
  int batch = 16;
  uint64_t seed = 0;
  bool amp = true;
  std::optional<int> workers;
  std::string project = "runs/detect";
  std::string name = "train";
  bool exist_ok = false;
  bool strict = false;
  bool profile = false;

  std::string optimizer = "auto";
  std::optional<double> lr0;
  double lrf = 0.01;
  bool cos_lr = false;
  std::optional<double> momentum;
  double weight_decay = 0.0005;
  int nbs = 64;
  double warmup_epochs = 3;
  double warmup_momentum = 0.8;
  std::optional<double> warmup_bias_lr;
  DetectionLossOptions gains;

  AugmentOptions augment;
  int close_mosaic = 10;
};

// Calls visit(name, field, meaning) for each option of a TrainOptions, const or not.
template <class Options, class Visit>
void for_each_option(Options& o, const Visit& visit) {
  visit("data", o.data, "A data.yaml, or the folder that holds one");
  visit("model", o.model, "yolov8n, s, m, l or x to start from scratch, or a weights file");
  visit("epochs", o.epochs, "Passes over the data; 100 unless steps is given");
  visit("steps", o.steps, "Batches to train on, in place of epochs");
  visit("imgsz", o.imgsz, "The side of the training images, in pixels; the weights file's, or 640");
  visit("batch", o.batch, "Images in a batch; auto or -1 takes the most that fit, up to nbs");
  visit("seed", o.seed, "Decides the first weights, the order and the augmentation");
  visit("amp", o.amp, "Compute in 16 bits where that is faster");
  visit("workers", o.workers, "Threads that load images; by default half the cores, up to 8");
  visit("project", o.project, "The folder that holds the runs");
  visit("name", o.name, "This run's folder; a number is added if it exists");
  visit("exist_ok", o.exist_ok, "Write into the folder even if it exists");
  visit("strict", o.strict, "Stop at any flaw in the data set");
  visit("profile", o.profile, "Time each op in the first epoch, and write trace.json and profile.txt");
  visit("optimizer", o.optimizer, "SGD, AdamW, or auto: AdamW up to 10,000 updates and SGD beyond");
  visit("lr0", o.lr0, "The first learning rate; 0.01 for SGD, 0.01 / (4 + classes) for AdamW");
  visit("lrf", o.lrf, "The last learning rate, as a part of the first");
  visit("cos_lr", o.cos_lr, "Lower the rate along a cosine, not a line");
  visit("momentum", o.momentum, "0.937 for SGD; AdamW's beta1, 0.9");
  visit("weight_decay", o.weight_decay, "On convolution weights, for nbs images");
  visit("nbs", o.nbs, "Batches are accumulated to about this many images for each update");
  visit("warmup_epochs", o.warmup_epochs, "How long the rate, momentum and accumulation take to rise");
  visit("warmup_momentum", o.warmup_momentum, "SGD's momentum at the start");
  visit("warmup_bias_lr", o.warmup_bias_lr, "The biases' rate at the start; 0.1 for optimizer=SGD, else 0");
  visit("box", o.gains.box_gain, "The box loss's gain");
  visit("cls", o.gains.class_gain, "The class loss's gain");
  visit("dfl", o.gains.distribution_gain, "The distribution focal loss's gain");
  visit("mosaic", o.augment.mosaic, "The chance that a sample is made of four images");
  visit("close_mosaic", o.close_mosaic, "The last epochs, which have no mosaic");
  visit("scale", o.augment.scale, "Zoom by 1 - scale to 1 + scale");
  visit("translate", o.augment.translate, "Shift by up to this part of the side");
  visit("hsv_h", o.augment.hsv_h, "Turn the hue by up to this part of the circle");
  visit("hsv_s", o.augment.hsv_s, "Change the saturation by up to this part");
  visit("hsv_v", o.augment.hsv_v, "Change the brightness by up to this part");
  visit("fliplr", o.augment.fliplr, "The chance of swapping left and right");
  visit("flipud", o.augment.flipud, "The chance of swapping top and bottom");
}

inline constexpr int kMaxBatch = 65536;
inline constexpr int kAutoBatch = -1;

// These throw InvalidArgument for an option that is out of range.
void check(const TrainOptions& options);
void require_range(std::string_view name, double value, double low, double high);

// Gives "auto", "SGD" or "AdamW", from any letter case.
std::string_view parse_optimizer(const std::string& name);

// Half the available cores, up to 8.
int default_workers();

}  // namespace berth::detect
