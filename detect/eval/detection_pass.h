#pragma once

#include "berth/core/ops/nms.h"
#include "berth/detect/batches.h"
#include "berth/detect/detector.h"

namespace berth::detect {

struct ImageDetections {
  int64_t image = 0;                  // Its place in EvaluationData::images().
  std::vector<Detection> detections;  // In the original image's pixels.
};

// For how many images to select detections at a time. Room for max_det rows takes memory however few are found.
int64_t images_at_once(const NmsOptions& nms);
// Copies the rows of KeptDetections from the device. The boxes stay in the canvas's pixels.
std::vector<std::vector<Detection>> read_detections(const Tensor& rows);

// The steps that prediction and validation take for each batch, once it is uploaded.
//
// A read waits for all that has been issued. So that the device stays busy, run() reads the previous batch's
// detections, issues this one's forward pass at once, and only then hands on what it has read.
class DetectionPass {
 public:
  using Found = std::function<void(std::vector<ImageDetections>)>;

  DetectionPass(const Detector& detector, NmsOptions nms, Found found)
      : detector_(detector), nms_(std::move(nms)), found_(std::move(found)) {}

  void run(const EvaluationBatch& batch, const std::function<DecodedDetections()>& forward);
  // Hands on the last batch's detections.
  void finish() { found_(read()); }

 private:
  void issue(const DecodedDetections& decoded, const EvaluationBatch& batch);
  // One copy from the device, unless max_det is in the thousands.
  std::vector<ImageDetections> read();
  void read_rows();

  const Detector& detector_;
  NmsOptions nms_;
  Found found_;
  Tensor rows_;                               // The latest detections, still on the device.
  std::vector<std::vector<Detection>> read_;  // For each image before those.
  std::vector<int64_t> indices_;
  std::vector<Letterbox> letterboxes_;
};

}  // namespace berth::detect
