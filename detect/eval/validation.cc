#include "berth/detect/validation.h"

#include <chrono>

#include "berth/core/ops/elementwise.h"
#include "berth/detect/step.h"
#include "berth/detect/train_options.h"
#include "berth/host/log.h"
#include "berth/train/loop.h"
#include "detect/eval/detection_pass.h"
#include "detect/eval/mistakes.h"
#include "host/background.h"
#include "host/require_range.h"

namespace berth::detect {
namespace {

// An anchor's float32 scores take as much memory as its 16-bit logits and their gradients do in training, and the
// logits are there too. With more classes than this, that would outweigh the activations that training keeps.
constexpr int kMaxClassesInWholeBatches = 800;

// Leaves the first half of the images in `batch`, and gives the others on the same canvas.
EvaluationBatch split_off_half(EvaluationBatch& batch) {
  const auto split = [](auto& items, int64_t kept) {
    std::remove_reference_t<decltype(items)> rest(items.begin() + kept, items.end());
    items.erase(items.begin() + kept, items.end());
    return rest;
  };
  const int moved = batch.size / 2;
  batch.size -= moved;
  return {.size = moved,
          .height = batch.height,
          .width = batch.width,
          .pixels = split(batch.pixels, int64_t{3} * batch.size * batch.height * batch.width),
          .indices = split(batch.indices, batch.size),
          .letterboxes = split(batch.letterboxes, batch.size)};
}

// Takes the batch's pixels, and adds the labels that training would see, in those pixels.
TrainingBatch labelled(EvaluationBatch& batch, const std::vector<LabelledImage>& images) {
  TrainingBatch result{.size = batch.size,
                       .height = batch.height,
                       .width = batch.width,
                       .pixels = std::move(batch.pixels),
                       .offsets = {0}};
  for (int i = 0; i < batch.size; ++i) {
    for (const Label& label : images[batch.indices[i]].labels) {
      if (label.crowd) continue;
      const Box box = batch.letterboxes[i].to_canvas(label.box);
      result.boxes.insert(result.boxes.end(), {box.x0, box.y0, box.x1, box.y1});
      result.classes.push_back(label.class_id);
    }
    result.offsets.push_back(static_cast<int32_t>(result.classes.size()));
  }
  return result;
}

// What a rank has found, as it travels to the others.
class Findings {
 public:
  void add(std::span<const ImageDetections> found) {
    for (const auto& [image, detections] : found) {
      const Header header{image, detections.size()};
      bytes_.append(reinterpret_cast<const char*>(&header), sizeof header);
      bytes_.append(reinterpret_cast<const char*>(detections.data()), detections.size() * sizeof(Detection));
    }
  }

  // Collective. Gives the images of the other ranks.
  std::vector<ImageDetections> exchange(const World& world) const {
    std::vector<ImageDetections> found;
    std::vector<std::string> all = world.gather_bytes(bytes_);
    all[world.rank()].clear();
    for (std::string_view left : all) {
      const auto take = [&left](void* to, size_t bytes) {
        left.remove_prefix(left.copy(static_cast<char*>(to), bytes));
      };
      while (!left.empty()) {
        Header header{};
        take(&header, sizeof header);
        std::vector<Detection> detections(header.detections);
        take(detections.data(), detections.size() * sizeof(Detection));
        found.push_back({header.image, std::move(detections)});
      }
    }
    return found;
  }

 private:
  struct Header {
    int64_t image;
    size_t detections;
  };

  std::string bytes_;
};

// The losses of whole batches. A detector divides its losses by sums over the batch, so a batch that is divided among
// passes or ranks carries those sums along, and only its last pass gives its losses.
class BatchLosses {
 public:
  BatchLosses(const Detector& detector, const DetectionLossOptions& gains, const World& world)
      : detector_(detector), gains_(gains), world_(world), meter_(std::ssize(detector.traits().loss_names)) {}

  // `whole_size` is the batch's number of images in this rank's last pass over it, which is collective, and else zero.
  DecodedDetections evaluate(DeviceBatch part, int64_t whole_size) {
    size_t calls = 0;
    part.labels.sum_over_shards = [&](const Tensor& own) {
      if (calls == sums_.size()) sums_.emplace_back();
      Tensor& sum = sums_[calls++];
      sum = sum.defined() ? sum + own : own;
      return whole_size > 0 && world_.size() > 1 ? world_.sum(sum) : sum;
    };
    const Evaluation evaluation = detector_.evaluate(part.images, part.labels, gains_);
    // A detector that asks for no sums gives means over the images that it was given.
    const double images = calls == 0 ? 1.0 * part.images.size(0) : 1.0 * whole_size / world_.size();
    if (images > 0) meter_.add(evaluation.losses, images);
    if (whole_size > 0) sums_.clear();
    return evaluation.decoded;
  }

  // Collective. For an image on average.
  std::vector<float> means() {
    const std::vector<double> means = meter_.means(world_);
    return {means.begin(), means.end()};
  }

 private:
  const Detector& detector_;
  DetectionLossOptions gains_;
  const World& world_;
  LossMeter meter_;
  std::vector<Tensor> sums_;  // Over this rank's passes so far, for each time that the detector asks in a pass.
};

}  // namespace

Validation evaluate(const Detector& detector, const EvaluationData& data, const ValidationOptions& options,
                    const World& world) {
  const std::vector<LabelledImage>& images = data.images();
  NmsOptions nms = options.inference.nms;
  nms.agnostic = nms.agnostic || options.single_cls;
  MapEvaluator evaluator(options.single_cls ? 1 : detector.class_count(), nms.max_det, nms.conf);
  // The mistakes are found at the best threshold, which is known only at the end.
  std::vector<std::vector<Detection>> all_found(images.size());
  const auto start = std::chrono::steady_clock::now();

  auto batches = data.with_default_stretch(detector.traits().stretches).batches(options.inference.workers);
  const bool halves = detector.class_count() > kMaxClassesInWholeBatches;
  std::optional<BatchLosses> losses;
  if (options.gains) losses.emplace(detector, *options.gains, world);

  // Only its jobs use `evaluator` and `all_found` until it has finished.
  Background matching;
  const auto count = [&](std::vector<ImageDetections> found) {
    for (auto& [image, detections] : found) {
      for (Detection& detection : detections) detection.class_id = options.single_cls ? 0 : detection.class_id;
      if (options.found) options.found(image, detections);
    }
    matching.finish();
    matching.add([&, found = std::move(found)]() mutable {
      for (ImageDetections& each : found) {
        evaluator.add(each.image, each.detections, images[each.image].labels);
        all_found[each.image] = std::move(each.detections);
      }
    });
  };
  Findings own;
  const auto count_own = [&](std::vector<ImageDetections> found) {
    if (world.size() > 1) own.add(found);
    count(std::move(found));
  };

  DetectionPass pass(detector, nms, count_own);
  const auto run = [&](EvaluationBatch batch, int64_t whole_size) {
    const DeviceBatch uploaded = upload(labelled(batch, images), options.inference.dtype);
    pass.run(batch, [&] { return losses ? losses->evaluate(uploaded, whole_size) : detector.detect(uploaded.images); });
  };
  // For the losses, all ranks go through the batches together, also one that they have no part of.
  const bool is_together = losses && world.size() > 1;
  const EvaluationDataOptions& layout = data.options();
  for (int64_t first = 0; first < std::ssize(images); first += layout.batch_size) {
    const int stops = options.should_stop && options.should_stop() ? 1 : 0;
    if ((is_together ? std::ranges::max(world.gather(stops)) : stops) != 0) break;
    const int64_t whole_size = std::min<int64_t>(layout.batch_size, std::ssize(images) - first);
    if ((layout.shard + layout.shards - first % layout.shards) % layout.shards < whole_size) {
      EvaluationBatch batch = batches.next().value();
      if (halves && batch.size > 1) run(split_off_half(batch), 0);
      run(std::move(batch), whole_size);
    } else if (is_together) {
      const int side = detector.traits().imgsz;
      losses->evaluate(upload({.height = side, .width = side, .offsets = {0}}, options.inference.dtype), whole_size);
    }
  }
  pass.finish();
  count(own.exchange(world));
  matching.finish();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

  Validation result{.scores = evaluator.scores()};
  const Score& all = result.scores.all;
  result.scores.seconds_per_image = seconds.count() / static_cast<double>(std::max<int64_t>(all.images, 1));
  if (losses) result.losses = losses->means();
  if (all.images < std::ssize(images)) return result;
  if (all.boxes == 0) log_once(LogLevel::kWarning, "the images to score have no boxes, so every score is 0");
  find_mistakes(result, all_found, images);
  return result;
}

int default_max_det(std::span<const LabelledImage> images) {
  int64_t densest = 0;
  for (const LabelledImage& image : images) densest = std::max(densest, std::ssize(image.labels));
  return static_cast<int>(std::clamp<int64_t>(2 * densest, kValidationNms.max_det, kMaxNmsCandidates));
}

void keep_classes(Dataset& dataset, const std::vector<int>& classes) {
  std::vector<bool> kept(dataset.classes.size(), classes.empty());
  for (const int id : classes) {
    require_range("a number in classes", id, 0, static_cast<double>(kept.size()) - 1);
    kept[id] = true;
  }
  for (std::vector<LabelledImage>& split : dataset.splits) {
    for (LabelledImage& image : split) {
      std::erase_if(image.labels, [&kept](const Label& label) { return !kept[label.class_id]; });
    }
  }
}

void merge_classes(Dataset& dataset) {
  dataset.classes = {std::string(kSingleClass)};
  for (const Split split : kSplits) {
    dataset.split_class_ids[static_cast<size_t>(split)] = {OriginalId()};
    for (LabelledImage& image : dataset.images(split)) {
      for (Label& label : image.labels) label.class_id = 0;
    }
  }
}

std::vector<int64_t> spread_over(int64_t count, int64_t wanted) {
  std::vector<int64_t> places(std::min(count, wanted));
  for (int64_t i = 0; i < std::ssize(places); ++i) places[i] = i * count / std::ssize(places);
  return places;
}

}  // namespace berth::detect
