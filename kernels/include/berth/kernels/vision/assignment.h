// Task-aligned assignment (Feng et al., 2021), label by label. Each label claims the ten anchors inside it whose
// predictions fit it best, so memory grows with the number of labels and never with labels times anchors.
#pragma once

#include "berth/kernels/activations.h"
#include "berth/kernels/vision/anchors.h"

namespace berth::kernels {

inline constexpr int kClaims = 10;
// A label's anchors are searched in this many interleaved parts, so that a large box does not hold up a GPU.
inline constexpr int kStripes = 16;

struct Fit {
  float overlap = 0;
  float alignment = 0;  // sqrt(class score) * overlap^6
};

// The best anchors so far, best first. Unused places have no alignment.
struct Claims {
  int anchors[kClaims] = {};
  float alignments[kClaims] = {};

  BERTH_KERNEL void offer(int anchor, float alignment) {
    int place = kClaims;
    for (; place > 0 && beats(anchor, alignment, place - 1); --place) {
      if (place == kClaims) continue;
      anchors[place] = anchors[place - 1];
      alignments[place] = alignments[place - 1];
    }
    if (place == kClaims) return;
    anchors[place] = anchor;
    alignments[place] = alignment;
  }

  BERTH_KERNEL bool has(int anchor) const {
    for (int place = 0; place < kClaims; ++place) {
      if (anchors[place] == anchor && alignments[place] > 0) return true;
    }
    return false;
  }

 private:
  BERTH_KERNEL bool beats(int anchor, float alignment, int place) const {
    return alignment > alignments[place] || (alignment == alignments[place] && anchor < anchors[place]);
  }
};

// The outcome of one claim. An anchor appears in one match at most.
struct Match {
  int label = -1;  // Negative if the claim came to nothing.
  int image = 0;
  int anchor = 0;
  Fit fit;
};

// A batch's predictions and labels.
struct DetectionBatch {
  AnchorGrids grids;
  LevelMatrices logits;
  const Corners<float>* predicted = nullptr;
  int images = 0;
  int class_count = 0;
  int capacity = 0;
  const Corners<float>* boxes = nullptr;
  const int32_t* classes = nullptr;
  const int32_t* offsets = nullptr;

  // Offsets are never trusted to lie within the capacity.
  BERTH_KERNEL int first_label(int image) const {
    return offsets[image] < 0 ? 0 : offsets[image] > capacity ? capacity : offsets[image];
  }

  // Negative for spare capacity.
  BERTH_KERNEL int image_of(int label) const {
    int low = 0;
    for (int high = images; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_label(middle) <= label ? low : high) = middle;
    }
    return images > 0 && first_label(low) <= label && label < first_label(low + 1) ? low : -1;
  }

  BERTH_KERNEL bool has_class(int label) const { return classes[label] >= 0 && classes[label] < class_count; }

  // Where a label looks for anchors. Small boxes are widened to the second level's stride, so that they hold some.
  BERTH_KERNEL Corners<float> reach(int label) const {
    const Corners<float> box = boxes[label];
    const auto least = static_cast<float>(grids.levels[grids.count > 1 ? 1 : 0].stride);
    const float x = (box.x0 + box.x1) / 2;
    const float y = (box.y0 + box.y1) / 2;
    const float half_width = max(box.x1 - box.x0, least) / 2;
    const float half_height = max(box.y1 - box.y0, least) / 2;
    return {x - half_width, y - half_height, x + half_width, y + half_height};
  }

  static BERTH_KERNEL bool holds(const Corners<float>& box, const Anchor& at) {
    return box.x0 < at.x * at.stride && at.x * at.stride < box.x1 && box.y0 < at.y * at.stride &&
           at.y * at.stride < box.y1;
  }

  BERTH_KERNEL Fit fit(int label, int image, int anchor, const Anchor& at) const {
    const float overlap = max(0.0F, complete_iou(boxes[label], predicted[int64_t{image} * grids.anchors + anchor]));
    const float score = Sigmoid::value(load<float>(logits.classes[at.level], at.row, classes[label]));
    const float cube = overlap * overlap * overlap;
    return {overlap, sqrt(score) * cube * cube};
  }
};

// For each label and stripe.
struct SearchAnchors : IndexedKernel {
  DetectionBatch batch;
  Claims* found = nullptr;

  static BERTH_KERNEL int cell(float position, int stride, int cells) {
    return static_cast<int>(min(max(0.0F, position / static_cast<float>(stride)), static_cast<float>(cells - 1)));
  }

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    const int label = static_cast<int>(index / kStripes);
    const int image = batch.image_of(label);
    Claims best;
    for (int i = 0; image >= 0 && batch.has_class(label) && i < batch.grids.count; ++i) {
      const AnchorGrids::Level& level = batch.grids.levels[i];
      const Corners<float> reach = batch.reach(label);
      const int left = cell(reach.x0, level.stride, level.width);
      const int top = cell(reach.y0, level.stride, level.height);
      const int width = cell(reach.x1, level.stride, level.width) + 1 - left;
      const int cells = (cell(reach.y1, level.stride, level.height) + 1 - top) * (width > 0 ? width : 0);
      for (int n = static_cast<int>(index % kStripes); n < cells; n += kStripes) {
        const int anchor = level.first_anchor + (top + n / width) * level.width + left + n % width;
        const Anchor at = batch.grids.find(image, anchor);
        if (DetectionBatch::holds(reach, at)) best.offer(anchor, batch.fit(label, image, anchor, at).alignment);
      }
    }
    found[index] = best;
  }
};

// For each label.
struct MergeClaims : IndexedKernel {
  const Claims* found = nullptr;
  Claims* claims = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t label) const {
    Claims best;
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const Claims& part = found[label * kStripes + stripe];
      for (int i = 0; i < kClaims && part.alignments[i] > 0; ++i) best.offer(part.anchors[i], part.alignments[i]);
    }
    claims[label] = best;
  }
};

// For each claim. An anchor that several labels claim goes to the label that it overlaps most, among all that hold it;
// the first claimant's match records that.
struct SettleClaims : IndexedKernel {
  DetectionBatch batch;
  const Claims* claims = nullptr;
  Match* matches = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    matches[index] = {};
    const int label = static_cast<int>(index / kClaims);
    if (claims[label].alignments[index % kClaims] == 0) return;
    const int anchor = claims[label].anchors[index % kClaims];
    const int image = batch.image_of(label);
    const int begin = batch.first_label(image);
    const int end = batch.first_label(image + 1);
    const Anchor at = batch.grids.find(image, anchor);

    bool contested = false;
    for (int other = begin; other < end && !contested; ++other) {
      contested = other != label && DetectionBatch::holds(batch.reach(other), at) && claims[other].has(anchor);
      if (contested && other < label) return;
    }
    Match match;
    for (int other = contested ? begin : label; other < (contested ? end : label + 1); ++other) {
      if (!batch.has_class(other) || !DetectionBatch::holds(batch.reach(other), at)) continue;
      const Fit fit = batch.fit(other, image, anchor, at);
      if (fit.overlap > match.fit.overlap) match = {other, image, anchor, fit};
    }
    matches[index] = match;
  }
};

// For each label: the factor from alignment to target score, by which its best anchor's score is its best overlap.
struct ScaleTargets : IndexedKernel {
  DetectionBatch batch;
  const Match* matches = nullptr;
  float* scales = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t label) const {
    const int image = batch.image_of(static_cast<int>(label));
    if (image < 0) return;
    Fit best;
    for (int i = batch.first_label(image) * kClaims, end = batch.first_label(image + 1) * kClaims; i < end; ++i) {
      if (matches[i].label != label) continue;
      best = {max(best.overlap, matches[i].fit.overlap), max(best.alignment, matches[i].fit.alignment)};
    }
    scales[label] = best.overlap / (best.alignment + 1e-9F);
  }
};

}  // namespace berth::kernels
