// Batches for training and evaluation, as host data. A loader shares what it needs with the object that made it, and
// may outlive it.
#pragma once

#include <memory>
#include <vector>

#include "berth/detect/augment.h"
#include "berth/detect/dataset.h"
#include "berth/train/loader.h"

namespace berth::detect {

class ImageCache;

// Resized images stay in memory, from their first use on, if all of a split's fit in this many bytes.
inline constexpr int64_t kDefaultCacheBytes = int64_t{2} << 30;
inline constexpr int kMaxImgsz = 8192;

// The labels are laid out as BoxLabels wants them, with no spare rows: there may be none, or thousands.
struct TrainingBatch {
  int size = 0;
  int height = 0;
  int width = 0;
  std::vector<uint8_t> pixels;   // [size, height, width, 3]
  std::vector<float> boxes;      // [labels, 4]
  std::vector<int32_t> classes;  // [labels]
  std::vector<int32_t> offsets;  // [size + 1]
};

struct TrainingDataOptions {
  int imgsz = 640;
  AugmentOptions augment;
  int64_t cache_bytes = kDefaultCacheBytes;
};

struct EpochOptions {
  uint64_t seed = 0;
  uint32_t epoch = 0;
  int batch_size = 16;  // The last batch may be short.
  int workers = 1;
  bool mosaic = true;  // False closes it, whatever AugmentOptions says.
};

class TrainingData {
 public:
  TrainingData(std::vector<LabelledImage> images, const TrainingDataOptions& options);

  int64_t size() const;  // In images.
  bool cached() const;

  // One augmented sample for each image, shuffled. The samples depend on the seed and the epoch, and not on the batch
  // size, the workers or the cache.
  Loader<TrainingBatch> epoch(const EpochOptions& options) const;

 private:
  std::shared_ptr<ImageCache> images_;
  AugmentOptions augment_;
};

struct EvaluationBatch {
  int size = 0;
  int height = 0;
  int width = 0;
  std::vector<uint8_t> pixels;         // [size, height, width, 3]
  std::vector<int64_t> indices;        // Each image's place in EvaluationData::images().
  std::vector<Letterbox> letterboxes;  // Their to_original() takes a box back to the image's own pixels.
};

struct EvaluationDataOptions {
  int imgsz = 640;
  int batch_size = 16;
  int stride = 32;  // A batch's height and width are multiples of this.
  int margin = 0;   // Pixels added to both before rounding up. Ultralytics validates with 16, and predicts with 0.
  int64_t cache_bytes = kDefaultCacheBytes;  // 0 suits a single pass.
};

// Images with their long side at imgsz, sorted by aspect ratio, on the smallest canvas that holds their batch.
class EvaluationData {
 public:
  EvaluationData(std::vector<LabelledImage> images, const EvaluationDataOptions& options);

  const std::vector<LabelledImage>& images() const;  // In the order given.
  Loader<EvaluationBatch> batches(int workers) const;

 private:
  std::shared_ptr<ImageCache> images_;
  EvaluationDataOptions options_;
};

}  // namespace berth::detect
