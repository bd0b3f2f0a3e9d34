// A detector of a user's own, whose results follow from the pixels.
#pragma once

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/detect/inference.h"
#include "berth/placement/scope.h"
#include "berth/train/layers.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"

namespace berth::detect {

// Finds each cell of 8x8 pixels that is red, as class 0, or blue, as class 1.
class ColourDetector final : public Detector {
 public:
  explicit ColourDetector(bool stretches) : stretches_(stretches) {
    std::vector<float> filters;
    for (const std::array<float, 3> pixel : {std::array{1.0F, -1.0F, -1.0F}, std::array{-1.0F, -1.0F, 1.0F}}) {
      for (int i = 0; i < 64; ++i) filters.insert(filters.end(), pixel.begin(), pixel.end());
    }
    const StateDict state = state_dict();
    state.at("conv.weight").detach().copy_from(permute(constant(filters, {2, 8, 8, 3}), {0, 3, 1, 2}));
    state.at("bn.weight").detach().fill(20.0 / 64);
    state.at("bn.bias").detach().fill(-12);
  }

  std::string architecture() const override { return "colours"; }
  int class_count() const override { return 2; }
  int stride() const override { return 8; }
  DetectorTraits traits() const override { return {.imgsz = 32, .stretches = stretches_}; }
  Tensor loss(const Tensor& images, const BoxLabels& /*labels*/, const DetectionLossOptions& /*gains*/) const override {
    return images;
  }
  DecodedDetections detect(const Tensor& images) const override {
    const EvaluationScope evaluating(*this);
    const Tensor logits = norm_(conv_(images));
    return decode_detections({{full({logits.size(0), logits.size(1), logits.size(2), 4}, 0.5), logits, stride()}});
  }

 private:
  bool stretches_;
  const nn::Conv2d& conv_ = add<nn::Conv2d>("conv", 3, 2, 8, Conv2dOptions{.stride = 8}, nn::Bias::kNo);
  const nn::BatchNorm& norm_ = add<nn::BatchNorm>("bn", 2);
};

// Its second class has no name, and it is left in training mode.
inline Model colour_model(bool stretches = false) { return {std::make_unique<ColourDetector>(stretches), {"red"}}; }

// Black, but for a red box.
inline Image red_box(ImageSize size, const Box& box) {
  Image image(size);
  for (auto y = static_cast<int>(box.y0); y < static_cast<int>(box.y1); ++y) {
    for (auto x = static_cast<int>(box.x0); x < static_cast<int>(box.x1); ++x) *image.at(x, y) = 255;
  }
  return image;
}

// Such as "0: 8 8 16 16; ".
inline std::string text_of(const std::vector<Detection>& found) {
  std::ostringstream text;
  for (const auto& [box, id, score] : found) {
    text << id << ": " << box.x0 << ' ' << box.y0 << ' ' << box.x1 << ' ' << box.y1 << "; ";
  }
  return text.str();
}

}  // namespace berth::detect
