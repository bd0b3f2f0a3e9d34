// Batches for training and evaluation, as host data. A loader shares what it needs with the object that made it, and
// may outlive it.
#pragma once

#include <memory>
#include <vector>

#include "berth/detect/augment.h"
#include "berth/detect/dataset.h"
#include "berth/train/loader.h"

namespace berth {
class World;
}  // namespace berth

namespace berth::detect {

class ImageCache;

inline constexpr int kMaxImgsz = 8192;
inline constexpr double kMaxMultiScale = 1;

// Resized images stay in memory, from their first use on, if all of a split's fit in its `cache_bytes`. By default that
// is half of the memory that is available now, less what other training runs have claimed and not yet filled.
int64_t default_cache_bytes();
// What a user's `cache=` allows: `automatic` for "auto", "true" or "ram", nothing for "false", or a size such as
// "4GiB". Throws InvalidArgument.
int64_t parse_cache(const std::string& text, int64_t automatic = default_cache_bytes());

// The labels are laid out as BoxLabels wants them, with no spare rows: there may be none, or thousands.
struct TrainingBatch {
  int size = 0;
  int height = 0;
  int width = 0;
  std::vector<uint8_t> pixels;   // [size, height, width, 3]
  std::vector<float> boxes;      // [labels, 4]
  std::vector<int32_t> classes;  // [labels]
  std::vector<int32_t> offsets;  // [size + 1]
  PlannedSamples planned;        // In place of the pixels, if those are left to the device.
};

// Turns a batch's planned samples, if it has any, into its pixels.
void compose_on_host(TrainingBatch& batch);

struct TrainingDataOptions {
  int imgsz = 640;
  AugmentOptions augment;
  int64_t cache_bytes = default_cache_bytes();
  // Batches images of like shapes, in a random order, on the smallest canvas that holds them. There is then no mosaic,
  // mixup or cutmix, and the samples depend on the batch size. Not for random crops.
  bool rect = false;
  double multi_scale = 0;  // Each batch's long side is drawn from imgsz times 1 - multi_scale to 1 + multi_scale.
  int stride = 32;         // Under either, a batch's sides are multiples of this.
  // Without the cache, the last images that were read are kept, so that a mosaic costs one decode and not four.
  bool keep_recent = true;
};

struct EpochOptions {
  uint64_t seed = 0;
  uint32_t epoch = 0;
  int batch_size = 16;  // Over all shards. The last batch may be short.
  int workers = 1;
  bool mosaic = true;       // False closes it, mixup and cutmix, whatever AugmentOptions says.
  int64_t first_batch = 0;  // The earlier ones are not made.
  // Each batch holds only the samples whose place in it leaves this remainder. That may be none of a short one.
  int shard = 0;
  int shards = 1;
  bool on_device = false;  // Leaves the pixels to upload(), which makes them on the device.
};

class TrainingData {
 public:
  TrainingData(std::vector<LabelledImage> images, const TrainingDataOptions& options);
  // Collective. The ranks of a machine share one cache, and each pays an equal part of it from its `cache_bytes`.
  TrainingData(std::vector<LabelledImage> images, const TrainingDataOptions& options, const World& world);

  int64_t size() const;  // In images.
  bool cached() const;
  int64_t cache_bytes() const;  // What the cache takes once it is full, or this rank's part of that.

  // One augmented sample for each image, shuffled. The samples depend on the seed and the epoch, and not on the batch
  // size, the shards, the workers or the cache.
  Loader<TrainingBatch> epoch(const EpochOptions& options) const;

 private:
  std::shared_ptr<ImageCache> images_;
  TrainingDataOptions options_;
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
  int64_t cache_bytes = default_cache_bytes();  // 0 suits a single pass.
  // Stretches every image to imgsz x imgsz, with no regard to stride and margin. Unset, predict() and evaluate() do as
  // the detector needs.
  std::optional<bool> stretch;
  // The shards take the images in turns. Each image keeps the canvas of its whole batch, and so its detections.
  int shard = 0;
  int shards = 1;
  bool rect = true;  // False gives every batch a square canvas, with no margin.
};

// Images with their long side at imgsz, sorted by aspect ratio, on the smallest canvas that holds their batch.
class EvaluationData {
 public:
  EvaluationData(std::vector<LabelledImage> images, const EvaluationDataOptions& options);

  const std::vector<LabelledImage>& images() const;  // In the order given.
  const EvaluationDataOptions& options() const { return options_; }
  int64_t cache_bytes() const;  // What this shard's cache takes once it is full.
  Loader<EvaluationBatch> batches(int workers) const;
  // The same images, with `stretch` in place of an unset one.
  EvaluationData with_default_stretch(bool stretch) const;

 private:
  std::shared_ptr<ImageCache> images_;
  EvaluationDataOptions options_;
};

}  // namespace berth::detect
