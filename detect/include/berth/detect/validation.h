// All that one pass over labelled images says about a detector.
#pragma once

#include "berth/detect/inference.h"
#include "berth/train/world.h"

namespace berth::detect {

struct Validation {
  // One image's detections.
  struct Example {
    int64_t image = 0;
    std::vector<Detection> detections;
  };
  // A detection of the kind Match::Kind::kUnlabelled.
  struct Unlabelled {
    int64_t image = 0;
    Detection detection;
  };

  Scores scores;
  std::vector<float> losses;  // For an image on average, if they were asked for.

  // The rest is of the detections above scores.all.best_conf.
  ConfusionMatrix confusion;
  std::vector<Example> examples;       // Up to eight images, spread over all.
  std::vector<Example> worst;          // Up to eight images with mistakes, the one with the most first.
  std::vector<Unlabelled> unlabelled;  // The best 200 of `unlabelled_count`, with each object once.
  int64_t unlabelled_count = 0;
};

struct ValidationOptions {
  InferenceOptions inference{.nms = kValidationNms};
  std::optional<DetectionLossOptions> gains;  // Asks for the losses, which come from the same forward pass.
  bool single_cls = false;                    // Every detection counts as class 0, the only one.
  // Called as predict() calls its own. What it throws ends the pass.
  std::function<void(int64_t, const std::vector<Detection>&)> found;
  // Asked before each batch. If it says so, the scores are of fewer images than the data has, and the result
  // has no mistakes or examples.
  std::function<bool()> should_stop;
};

// On the current device. The detector should be in evaluation mode. Collective: `data` is this rank's shard, and
// every rank gets the result of all, and hears of every image.
Validation evaluate(const Detector& detector, const EvaluationData& data, const ValidationOptions& options = {},
                    const World& world = World());

// The max_det that leaves room for every object of the densest image, and for as many false detections. It is at least
// 300.
int default_max_det(std::span<const LabelledImage> images);

// The name that `single_cls` gives its one class.
inline constexpr std::string_view kSingleClass = "item";

// Leaves only the labels of these classes, which keep their numbers. No classes means all. Throws InvalidArgument for a
// number that the data set lacks.
void keep_classes(Dataset& dataset, const std::vector<int>& classes);
// Makes all classes one.
void merge_classes(Dataset& dataset);

struct ScoredClasses {
  bool single_cls = false;
  std::vector<int> filter;  // For NmsOptions::classes.
  // The classes that are not scored: those that have boxes and that the model lacks, and those that the data set lacks.
  std::vector<std::string> only_in_data;
  std::vector<std::string> only_in_model;
};

// Gives the labels the numbers that the model's detections have. Classes match by name, ignoring case, and the labels
// of the others are dropped, as are those that `only` leaves out. A model that was trained with single_cls implies it.
// Throws InvalidArgument if no class is shared.
ScoredClasses align_classes(Dataset& dataset, const Model& model, bool single_cls = false,
                            const std::vector<int>& only = {});
// Whether it was trained with single_cls.
bool is_single_class(const Model& model);

// The places of `wanted` items out of `count`, or of all if there are fewer, spread evenly and in order.
std::vector<int64_t> spread_over(int64_t count, int64_t wanted);

}  // namespace berth::detect
