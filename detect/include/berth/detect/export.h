// Trained detectors for other runtimes.
#pragma once

#include "berth/detect/detector.h"

namespace berth::detect {

struct ExportOptions {
  // Of the input, rounded up to the detector's stride. By default each is the size that the model was trained at.
  std::optional<int> height;
  std::optional<int> width;
  int batch = 1;
  bool dynamic = false;  // Leaves the batch, height and width open.
  int max_det = 300;     // The rows of the output, with `nms` or from a detector that is_nms_free().
  // Float16 weights, and a network that computes in float16. The input, the boxes and the output stay float32.
  bool half = false;
  int opset = 13;  // ONNX's operator set, from 11 to 23.

  bool nms = false;  // Puts non-maximum suppression into the file. These three are its options, as in NmsOptions.
  float conf = 0.25F;
  std::optional<float> iou;
  bool agnostic_nms = false;
};

// The bytes of an ONNX file, with batch norm folded into the convolutions.
//
// Its input "images" is [batch, 3, height, width], RGB from 0 to 1. Its output "output0" is [batch, 4 + classes,
// anchors]: each box's centre, width and height in the input's pixels, and then its scores, before non-maximum
// suppression. With `nms`, or if the detector is_nms_free(), it is [batch, max_det, 6] instead: two corners, the score
// and the class, best first. Rows after the last detection are zeros. The metadata is as Ultralytics reads it.
//
// The detector is on any device, and runs once there. Throws InvalidArgument unless it is in evaluation mode and its
// ops have ONNX forms, as berth/train/onnx.h says.
std::string to_onnx(const Model& model, const ExportOptions& options = {});

// Writes them to a new file, whole or not at all. Throws FileError if it exists.
void export_onnx(const std::filesystem::path& path, const Model& model, const ExportOptions& options = {});

// The bytes of a PyTorch checkpoint that Ultralytics' YOLO() opens, predicts with and fine-tunes from. `half` stores
// the weights in float16. Throws InvalidArgument unless the detector is a YOLOv8, YOLO11 or YOLO26.
std::string to_pt(const Model& model, bool half = false);

// Writes `bytes` to a new file beside `weights`, whole or not at all, and gives its path. With the extension ".onnx",
// that is best.onnx for best.safetensors, or else the first of best-2.onnx, best-3.onnx and so on that does not exist.
// Throws FileError.
std::filesystem::path save_beside(const std::filesystem::path& weights, std::string_view extension,
                                  std::string_view bytes);

}  // namespace berth::detect
