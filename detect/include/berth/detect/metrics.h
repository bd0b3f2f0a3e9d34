// How well detections match labels: mean average precision as pycocotools computes it, the best confidence threshold,
// and the mistakes at a threshold.
#pragma once

#include <array>
#include <cmath>
#include <map>
#include <span>
#include <vector>

#include "berth/detect/box.h"

namespace berth::detect {

// COCO's sizes of objects, by a box's area in the original image: up to 32x32 pixels, up to 96x96, and larger.
inline constexpr std::array kObjectSizes = {"small", "medium", "large"};

// With more classes that have boxes, only their mean has curves by confidence.
inline constexpr int kMaxClassesWithCurves = 1000;

struct Score {
  int64_t images = 0;  // For a class, those that have a box of it.
  int64_t boxes = 0;   // Labels, without crowds and difficult ones.
  double map50 = 0;
  double map50_95 = 0;
  // These two and `f1` are at IoU 0.5, and of the detections above Scores::all.best_conf. A class whose detections all
  // lie below that has a precision of 1, unless no detection of any class is right.
  double precision = 0;
  double recall = 0;
  // At IoU 0.5, the best precision at a recall of at least 0, 0.01, ... 1. Its mean is map50. Empty with no boxes.
  std::vector<float> curve;

  double f1 = 0;
  double map75 = 0;
  // mAP50-95 for each of kObjectSizes. NaN if no box has that size.
  std::array<double, kObjectSizes.size()> map_by_size{NAN, NAN, NAN};
  // The `conf`, in steps of 0.001, that gives this class its best F1, or all classes their best mean F1. If a range of
  // thresholds does, it is the middle of that range. If no detection is right, it is prediction's default.
  double best_conf = 0;
  double best_f1 = 0;
  // At thresholds from 0 to 1 in equal steps: 101 for a class, and 1,001 for the mean. Empty with no boxes.
  std::vector<float> precision_by_conf;
  std::vector<float> recall_by_conf;
  std::vector<float> f1_by_conf;
};

struct Scores {
  Score all;                   // Means over the classes that have boxes.
  std::vector<Score> classes;  // By class id. A class with no boxes has a default Score.
  // Set by evaluate(): the whole pass, from reading the files to matching the boxes, divided by its images.
  double seconds_per_image = 0;
};

class MapEvaluator {
 public:
  // Only the best `max_det` detections of each class in an image count. `conf` is the threshold that the detections
  // have already passed, so no best_conf lies below it.
  explicit MapEvaluator(int classes, int max_det = 300, float conf = 0);

  // Takes one image's detections, in any order, and labels, in the same pixels. `image` is its number in the data set,
  // which breaks ties between equal scores, so the order of the calls does not matter.
  void add(int64_t image, std::span<const Detection> detections, std::span<const Label> labels);

  // Scores the classes side by side, on up to num_threads() threads.
  Scores scores() const;

 private:
  // Index 0 is for objects of all sizes, and the others are for kObjectSizes.
  template <class T>
  using BySize = std::array<T, 1 + kObjectSizes.size()>;

  // A detection, with one bit for each IoU threshold.
  struct Outcome {
    int64_t image;
    float score;
    BySize<uint16_t> matched;
    BySize<uint16_t> ignored;
  };
  struct ClassRecord {
    int64_t images = 0;
    BySize<int64_t> boxes{};
    std::vector<Outcome> outcomes;
  };
  struct ClassScore;

  ClassScore score_class(ClassRecord record) const;

  std::vector<ClassRecord> classes_;
  int64_t images_ = 0;
  int max_det_;
  float conf_;
};

// What became of a detection or of a label.
struct Match {
  enum class Kind : uint8_t {
    kCorrect,
    kWrongClass,  // The detection lies on a label of another class, which no detection of that class took.
    kFalse,       // It overlaps a label, but is a duplicate or is badly placed.
    kUnlabelled,  // It overlaps no label by kUnlabelledIou. The data set may lack a label there.
    kMissed,      // A label that no detection took.
  };

  static constexpr double kIou = 0.5;
  static constexpr double kUnlabelledIou = 0.3;

  Kind kind = Kind::kCorrect;
  Detection detection;  // Unset for kMissed.
  Label label;          // Unset for kFalse and kUnlabelled.
};

// Matches one image's detections above `conf`, in any order, with its labels. The correct ones are those that precision
// and recall count. Crowds and difficult objects, and the detections of them, are left out.
std::vector<Match> match_detections(std::span<const Detection> detections, std::span<const Label> labels, float conf);

// What each kind of object was taken for.
struct ConfusionMatrix {
  static constexpr float kConf = 0.25F;
  static constexpr int32_t kBackground = -1;

  // Each takes one image.
  void add(std::span<const Match> matches);
  void add(std::span<const Detection> detections, std::span<const Label> labels, float conf = kConf) {
    add(match_detections(detections, labels, conf));
  }

  std::map<std::pair<int32_t, int32_t>, int64_t> counts;  // By the true class and the predicted one. None is zero.
};

}  // namespace berth::detect
