#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "berth/core/ops/vision.h"
#include "berth/train/module.h"

namespace berth::detect {

inline constexpr int kMaxClasses = 100'000;

// What the trainer, validation and prediction need of a network. Images are NHWC RGB from 0 to 1, in any floating
// dtype, with sides that are multiples of stride().
class Detector : public Module {
 public:
  virtual std::string architecture() const = 0;  // Such as "yolov8n".
  virtual int class_count() const = 0;
  virtual int stride() const = 0;

  // Float32 [3]: the box, class and distribution losses, for an image on average.
  virtual Tensor loss(const Tensor& images, const BoxLabels& labels, const DetectionLossOptions& gains) const = 0;
  virtual DecodedDetections detect(const Tensor& images) const = 0;
};

// With random weights, on the current device. Throws InvalidArgument for an unknown name.
std::unique_ptr<Detector> make_detector(std::string_view architecture, int class_count);
bool is_architecture(std::string_view name);

// `imgsz`, rounded up to a multiple of the detector's stride, with a warning if that changes it.
int usable_imgsz(const Detector& detector, int imgsz);

// A network with what is needed to use it.
struct Model {
  std::unique_ptr<Detector> detector;
  std::vector<std::string> classes;  // Empty if the file did not name them.
  std::optional<int> imgsz;          // That it was trained at.
};

// Writes a safetensors file with Ultralytics' tensor names and layouts, atomically.
void save_model(const std::filesystem::path& path, const Model& model);
// Reads such a file, or a bare YOLOv8 state dict, onto the current device and in evaluation mode. Throws FileError.
Model load_model(const std::filesystem::path& path);
// What a `model=` option gives: a loaded file, or for the name of an architecture no detector.
Model weights_of(const std::string& model);

}  // namespace berth::detect
