#include "berth/core/ops/nms.h"

#include "core/op_trace.h"
#include "core/ops/vision/detection.h"
#include "kernels/shared/vision/nms.h"

namespace berth {
namespace {

// Undefined if all are.
Tensor wanted_classes(const Op& op, const std::vector<int>& ids, int64_t classes) {
  if (ids.empty()) return {};
  std::vector<uint8_t> wanted(classes);
  for (const int id : ids) {
    op.require(id >= 0 && id < classes, "classes has {}, expected 0 to {}", id, classes - 1);
    wanted[id] = 1;
  }
  Tensor mask = op.output({classes}, DType::kUInt8);
  runtime::upload(op.device(), buffer(mask).data, wanted.data(), wanted.size());
  return mask;
}

KeptDetections suppress(const Op& op, const DecodedDetections& decoded, const NmsOptions& options) {
  const float iou = options.iou.value_or(kDefaultNmsIou);
  op.require(options.conf >= 0 && options.conf <= 1 && iou >= 0 && iou <= 1 && options.max_det >= 1,
             "conf is {}, iou is {} and max_det is {}; expected 0 to 1, 0 to 1 and at least 1", options.conf, iou,
             options.max_det);
  const Tensor given = op.input(decoded.scores, "scores");
  op.require(given.rank() == 3 && given.dtype() == DType::kFloat32,
             "scores is {}, expected float32 [N, anchors, classes]", given);
  const int64_t images = given.shape()[0];
  const int64_t anchors = given.shape()[1];
  const int64_t classes = given.shape()[2];
  op.require(classes <= kernels::kMaxCounted && anchors <= INT32_MAX && anchors * classes <= INT32_MAX,
             "scores has shape {}, expected under 2^31 for each image and at most 2^24 classes", given.shape());
  const Tensor boxes = as_packed(op.input(decoded.boxes, "boxes", DType::kFloat32, {images, anchors, 4}));
  const Tensor scores = as_packed(given);
  const Tensor wanted = wanted_classes(op, options.classes, classes);

  const auto places = static_cast<uint32_t>(anchors * classes);
  // So many adjacent scores make one candidate.
  const auto each = static_cast<uint32_t>(options.multi_label ? 1 : std::max<int64_t>(classes, 1));
  const uint32_t width = each * std::max(kernels::kGroupWidth / each, 1U);
  const kernels::ScoreGroups groups{.scores = data(scores),
                                    .wanted = data<uint8_t>(wanted),
                                    .places = places,
                                    .classes = static_cast<uint32_t>(classes),
                                    .width = width,
                                    .groups = (places + width - 1) / width,
                                    .conf = std::abs(options.conf),  // Minus zero has other bits.
                                    .multi_label = options.multi_label};
  const int capacity = std::min({options.max_det, kMaxNmsCandidates, static_cast<int>(places / each)});
  const uint32_t rival_sets = options.agnostic ? 1 : groups.classes;

  const Device& device = op.device();
  KeptDetections result{op.output({images, capacity, 6}, DType::kFloat32), op.output({images}, DType::kInt32)};
  const Tensor heads = allocate_structs<kernels::Candidate>(device, images * groups.groups);
  const Tensor kept = allocate_structs<kernels::KeptBox>(device, images * capacity);
  const Tensor latest_rivals = allocate_structs<int32_t>(device, images * rival_sets);
  runtime::launch(device, kernels::FindGroupHeads{{images * groups.groups}, groups, data<kernels::Candidate>(heads)});
  runtime::launch(device, kernels::SuppressCandidates{{.rows = images, .cols = places, .alone = true},
                                                      groups,
                                                      data<kernels::Corners<float>>(boxes),
                                                      anchors,
                                                      iou,
                                                      kMaxNmsCandidates,
                                                      capacity,
                                                      rival_sets,
                                                      data<kernels::Candidate>(heads),
                                                      data<kernels::KeptBox>(kept),
                                                      data<int32_t>(latest_rivals),
                                                      data<kernels::DetectionRow>(result.rows),
                                                      data<int32_t>(result.counts)});
  return result;
}

}  // namespace

KeptDetections non_maximum_suppression(const DecodedDetections& decoded, const NmsOptions& options) {
  BERTH_TRACE_OP("non_maximum_suppression", non_maximum_suppression(decoded, options), decoded.boxes, decoded.scores,
                 options.max_det, options.conf, options.iou.value_or(kDefaultNmsIou), options.agnostic,
                 options.multi_label || !options.classes.empty());
  return suppress(Op({"non_maximum_suppression", "NonMaxSuppression"}, decoded.scores), decoded, options);
}

KeptDetections top_detections(const DecodedDetections& decoded, const NmsOptions& options) {
  BERTH_TRACE_OP("top_detections", top_detections(decoded, options), decoded.boxes, decoded.scores, options.max_det,
                 options.conf != 0 || options.agnostic || !options.classes.empty());
  NmsOptions ranking = options;
  ranking.iou = 1;  // No overlap exceeds this.
  ranking.multi_label = !options.agnostic;
  return suppress(Op({"top_detections", "TopKV2"}, decoded.scores), decoded, ranking);
}

}  // namespace berth
