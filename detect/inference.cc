#include "berth/detect/inference.h"

#include "berth/core/ops/layout.h"
#include "berth/detect/step.h"
#include "berth/placement/log.h"

namespace berth::detect {

void predict(const Detector& detector, const EvaluationData& data, const InferenceOptions& options,
             const std::function<void(int64_t, std::vector<Detection>)>& found) {
  auto batches = data.batches(options.workers);
  while (const auto batch = batches.next()) {
    const DecodedDetections decoded =
        detector.detect(upload_images(batch->pixels, {batch->size, batch->height, batch->width, 3}, options.dtype));
    for (int i = 0; i < batch->size; ++i) {
      std::vector<Detection> detections = non_maximum_suppression(
          slice(decoded.boxes, 0, i, i + 1).to_vector(), slice(decoded.scores, 0, i, i + 1).to_vector(), options.nms);
      for (Detection& detection : detections) detection.box = batch->letterboxes[i].to_original(detection.box);
      found(batch->indices[i], std::move(detections));
    }
  }
}

Scores validate(const Detector& detector, const EvaluationData& data, const InferenceOptions& options) {
  MapEvaluator evaluator(detector.class_count(), options.nms.max_det);
  predict(detector, data, options, [&](int64_t image, const std::vector<Detection>& detections) {
    evaluator.add(image, detections, data.images()[image].labels);
  });
  Scores scores = evaluator.scores();
  if (scores.all.boxes == 0) log_once(LogLevel::kWarning, "the images to score have no boxes, so every score is 0");
  return scores;
}

}  // namespace berth::detect
