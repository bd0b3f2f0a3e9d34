#include "detect/eval/detection_pass.h"

#include <utility>

#include "berth/core/ops/layout.h"

namespace berth::detect {

int64_t images_at_once(const NmsOptions& nms) {
  constexpr int64_t kMaxRows = 1 << 16;
  return kMaxRows / std::clamp(nms.max_det, 1, kMaxNmsCandidates);
}

std::vector<std::vector<Detection>> read_detections(const Tensor& rows) {
  struct Row {
    Box box;
    float score;
    float class_id;
  };
  const int64_t capacity = rows.size(1);
  std::vector<Row> values(rows.size(0) * capacity);
  rows.read(std::as_writable_bytes(std::span(values)));
  std::vector<std::vector<Detection>> found(rows.size(0));
  for (size_t image = 0; image < found.size(); ++image) {
    for (const Row& row : std::span(values).subspan(image * capacity, capacity)) {
      if (row.score == 0) break;
      found[image].push_back({row.box, static_cast<int32_t>(row.class_id), row.score});
    }
  }
  return found;
}

void DetectionPass::run(const EvaluationBatch& batch, const std::function<DecodedDetections()>& forward) {
  std::vector<ImageDetections> earlier = read();
  issue(forward(), batch);
  found_(std::move(earlier));
}

void DetectionPass::issue(const DecodedDetections& decoded, const EvaluationBatch& batch) {
  const int64_t at_once = images_at_once(nms_);
  for (int64_t first = 0; first < batch.size; first += at_once) {
    read_rows();
    const int64_t end = std::min<int64_t>(first + at_once, batch.size);
    rows_ = detector_.select({slice(decoded.boxes, 0, first, end), slice(decoded.scores, 0, first, end)}, nms_).rows;
  }
  indices_ = batch.indices;
  letterboxes_ = batch.letterboxes;
}

void DetectionPass::read_rows() {
  if (!rows_.defined()) return;
  for (std::vector<Detection>& each : read_detections(std::exchange(rows_, {}))) read_.push_back(std::move(each));
}

std::vector<ImageDetections> DetectionPass::read() {
  read_rows();
  std::vector<ImageDetections> found;
  for (std::vector<Detection>& detections : std::exchange(read_, {})) {
    const size_t i = found.size();
    for (Detection& each : detections) each.box = letterboxes_[i].to_original(each.box);
    found.push_back({indices_[i], std::move(detections)});
  }
  return found;
}

}  // namespace berth::detect
