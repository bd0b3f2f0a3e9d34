#include "berth/core/ops/vision.h"

#include "images.h"

namespace berth {
namespace {

static_assert(kDistanceBins == kernels::kBins);

using Box = kernels::Corners<float>;

// Memory for `count` of a kernel's own structs.
template <class T>
Tensor allocate_structs(const Device& device, int64_t count) {
  return allocate(device, {count, static_cast<int64_t>(sizeof(T)) / 4}, DType::kFloat32);
}

// The checked levels. Level i has its box logits at 2 * i and its class logits after them.
struct Predictions {
  Predictions(const Op& op, const std::vector<DetectionLevel>& levels) {
    op.require(!levels.empty() && levels.size() <= kernels::kMaxLevels, "got {} levels, expected 1 to {}",
               levels.size(), kernels::kMaxLevels);
    for (const DetectionLevel& level : levels) {
      const Shape own = image_input(op, level.class_logits, "a level's class logits").shape();
      const Shape& first = levels[0].class_logits.shape();
      const DType dtype = levels[0].class_logits.dtype();
      op.require(level.stride >= 1, "a level has stride {}, expected at least 1", level.stride);
      op.require(own[1] >= 1 && own[2] >= 1 && own[1] * own[2] <= INT32_MAX - grids.anchors,
                 "a level has shape {}, expected at least one cell and under 2^31 anchors", own);
      inputs.push_back(
          op.input(level.box_logits, "a level's box logits", dtype, {first[0], own[1], own[2], 4 * kernels::kBins}));
      inputs.push_back(
          op.input(level.class_logits, "a level's class logits", dtype, {first[0], own[1], own[2], first[3]}));
      grids.levels[grids.count++] = {static_cast<int>(own[1]), static_cast<int>(own[2]), level.stride, grids.anchors};
      grids.anchors += static_cast<int>(own[1] * own[2]);
    }
    for (const Tensor& input : inputs) logits.push_back(as_matrix(input));
  }

  int64_t images() const { return logits[1].shape()[0]; }
  int64_t classes() const { return cols(logits[1]); }

  static kernels::LevelMatrices matrices(const std::vector<Tensor>& tensors) {
    kernels::LevelMatrices result;
    for (size_t i = 0; i < tensors.size(); ++i)
      (i % 2 == 0 ? result.boxes : result.classes)[i / 2] = matrix(tensors[i]);
    return result;
  }

  Tensor decode_boxes() const {
    Tensor boxes = allocate(logits[0].device(), {images(), grids.anchors, 4}, DType::kFloat32);
    boxes.device().launch(kernels::DecodeBoxes{{images() * grids.anchors}, grids, matrices(logits), data<Box>(boxes)});
    return boxes;
  }

  kernels::AnchorGrids grids;
  std::vector<Tensor> inputs;
  std::vector<Tensor> logits;  // The inputs as matrices.
};

struct Assignment {
  Tensor matches;
  Tensor scales;
};

Assignment assign(const Device& device, const kernels::DetectionBatch& batch) {
  const int64_t labels = batch.capacity;
  const int64_t anchors = int64_t{batch.images} * batch.grids.anchors;
  const Tensor found = allocate_structs<kernels::Claims>(device, labels * kernels::kStripes);
  const Tensor claims = allocate_structs<kernels::Claims>(device, labels);
  Assignment result{allocate_structs<kernels::Match>(device, anchors), allocate_structs<float>(device, labels)};
  auto* matches = data<kernels::Match>(result.matches);
  device.launch(kernels::SearchAnchors{{labels * kernels::kStripes}, batch, data<kernels::Claims>(found)});
  device.launch(kernels::MergeClaims{{labels}, data<kernels::Claims>(found), data<kernels::Claims>(claims)});
  device.launch(kernels::SettleClaims{{anchors}, batch, data<kernels::Claims>(claims), matches});
  device.launch(kernels::ScaleTargets{{labels}, batch, matches, data(result.scales)});
  return result;
}

Tensor weigh(const Tensor& parts, const kernels::LossParts& gains, const Tensor& totals) {
  Tensor result = allocate(parts.device(), {3}, DType::kFloat32);
  parts.device().launch(kernels::WeighLosses{{1},
                                             gains,
                                             data<kernels::MatchTerms>(totals),
                                             data<kernels::LossParts>(parts),
                                             data<kernels::LossParts>(result)});
  return result;
}

Tensor first_level(const std::vector<DetectionLevel>& levels) {
  return levels.empty() ? Tensor() : levels[0].box_logits;
}

}  // namespace

Tensor detection_loss(const std::vector<DetectionLevel>& levels, const BoxLabels& labels,
                      const DetectionLossOptions& options) {
  constexpr int64_t kMostLabels = 1 << 24;
  const Op op({"detection_loss", "DetectionLoss"}, first_level(levels));
  const Predictions predictions(op, levels);
  const int64_t capacity = labels.boxes.defined() && labels.boxes.rank() > 0 ? labels.boxes.shape()[0] : 0;
  op.require(capacity <= kMostLabels, "got room for {} labels, expected at most {}", capacity, kMostLabels);
  const Tensor boxes = as_packed(op.input(labels.boxes, "the labels' boxes", DType::kFloat32, {capacity, 4}));
  const Tensor classes = as_packed(op.input(labels.classes, "the labels' classes", DType::kInt32, {capacity}));
  const Tensor offsets =
      as_packed(op.input(labels.offsets, "the labels' offsets", DType::kInt32, {predictions.images() + 1}));

  const Tensor predicted = predictions.decode_boxes();
  const kernels::DetectionBatch batch{.grids = predictions.grids,
                                      .logits = Predictions::matrices(predictions.logits),
                                      .predicted = data<Box>(predicted),
                                      .images = static_cast<int>(predictions.images()),
                                      .class_count = static_cast<int>(predictions.classes()),
                                      .capacity = static_cast<int>(capacity),
                                      .boxes = data<Box>(boxes),
                                      .classes = data<int32_t>(classes),
                                      .offsets = data<int32_t>(offsets)};
  const Assignment assignment = assign(op.device(), batch);
  const int64_t anchors = rows(predicted);
  const Tensor terms = allocate_structs<kernels::MatchTerms>(op.device(), anchors);
  op.device().launch(kernels::MatchLosses{{anchors},
                                          batch,
                                          data<kernels::Match>(assignment.matches),
                                          data(assignment.scales),
                                          data<kernels::MatchTerms>(terms)});
  const Tensor totals = op.output({cols(terms)}, DType::kFloat32);
  sum_rows(totals, terms);
  const auto class_part = [](const Tensor& parts) { return narrow(parts, 0, 1, 1); };
  for (size_t i = 1; i < predictions.logits.size(); i += 2) {
    sum_all({class_part(totals), true}, predictions.logits[i], kernels::Term::kSoftplus);
  }
  const kernels::LossParts gains{options.box_gain, options.class_gain, options.distribution_gain};
  Tensor losses = weigh(totals, gains, totals);
  if (!Op::records(predictions.inputs)) return losses;

  // All the memory that `batch` points to, with the logits first. Detached, it cannot be evicted and so move.
  std::vector<Saved> kept;
  kept.reserve(predictions.logits.size() + 4);
  for (const Tensor& logits : predictions.logits) kept.emplace_back(logits.detach());
  for (const Tensor& other : {predicted, boxes, classes, offsets}) kept.emplace_back(other.detach());
  op.record(losses, predictions.inputs, [=](const Tensor& dy, Gradients& inputs) {
    for (const Saved& saved : kept) saved.get();
    const Tensor factors = weigh(as_packed(dy), gains, totals);
    std::vector<Tensor> gradients;
    for (int i = 0; i < 2 * batch.grids.count; ++i) {
      const Target target = inputs.matrix_target(i);
      gradients.push_back(target.tensor);
      if (!inputs.needed(i)) continue;
      i % 2 == 0 ? clear(target)
                 : compute(target, kernels::Gradient<kernels::Softplus>{}, class_part(factors), kept[i].get());
    }
    dy.device().launch(kernels::MatchGradients{{anchors},
                                               batch,
                                               data<kernels::Match>(assignment.matches),
                                               data(assignment.scales),
                                               data<kernels::LossParts>(factors),
                                               Predictions::matrices(gradients)});
  });
  return losses;
}

DecodedDetections decode_detections(const std::vector<DetectionLevel>& levels) {
  const Op op({"decode_detections", "DecodeDetections"}, first_level(levels));
  const Predictions predictions(op, levels);
  const Tensor scores =
      op.output({predictions.images(), predictions.grids.anchors, predictions.classes()}, DType::kFloat32);
  for (int i = 0; i < predictions.grids.count; ++i) {
    const Tensor& logits = predictions.logits[2 * i + 1];
    Shape strides = packed_strides(logits.shape());
    strides[0] = scores.strides()[0];
    compute(view(scores, logits.shape(), strides, predictions.grids.levels[i].first_anchor * cols(scores)),
            kernels::Value<kernels::Sigmoid>{}, logits);
  }
  return {predictions.decode_boxes(), scores};
}

}  // namespace berth
