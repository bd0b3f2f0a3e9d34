// Mean average precision, as pycocotools computes it for boxes of all sizes.
#pragma once

#include <span>
#include <vector>

#include "berth/detect/box.h"

namespace berth::detect {

struct Score {
  int64_t images = 0;  // For a class, those that have a box of it.
  int64_t boxes = 0;   // Labels, without crowds and difficult ones.
  double map50 = 0;
  double map50_95 = 0;
  // At IoU 0.5, and at the confidence that gives the class its best F1.
  double precision = 0;
  double recall = 0;
};

struct Scores {
  Score all;                   // Means over the classes that have boxes.
  std::vector<Score> classes;  // By class id. A class with no boxes is all zeros.
};

class MapEvaluator {
 public:
  // Only the best `max_det` detections of each class in an image count.
  explicit MapEvaluator(int classes, int max_det = 300);

  // Takes one image's detections, in any order, and labels, in the same pixels. `image` is its number in the data set,
  // which breaks ties between equal scores, so the order of the calls does not matter.
  void add(int64_t image, std::span<const Detection> detections, std::span<const Label> labels);

  Scores scores() const;

 private:
  // A detection, with one bit for each IoU threshold.
  struct Outcome {
    int64_t image;
    float score;
    uint16_t matched;
    uint16_t ignored;
  };
  struct ClassRecord {
    int64_t images = 0;
    int64_t boxes = 0;
    std::vector<Outcome> outcomes;
  };

  static Score score_class(ClassRecord record);

  std::vector<ClassRecord> classes_;
  int64_t images_ = 0;
  int max_det_;
};

}  // namespace berth::detect
