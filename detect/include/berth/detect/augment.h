// YOLOv8's training augmentation.
#pragma once

#include <span>
#include <vector>

#include "berth/core/random.h"
#include "berth/detect/dataset.h"

namespace berth::detect {

// Ultralytics' names and defaults. Each is from 0, which turns it off, to 1; `scale` stops at 0.99.
struct AugmentOptions {
  float mosaic = 1;        // The chance that a sample is made of four images.
  float scale = 0.5F;      // Zooms by 1 - scale to 1 + scale.
  float translate = 0.1F;  // Shifts by up to this part of the side.
  float hsv_h = 0.015F;    // Turns the hue by up to this part of the circle.
  float hsv_s = 0.7F;      // Multiplies the saturation by 1 - hsv_s to 1 + hsv_s.
  float hsv_v = 0.4F;      // The same for the value.
  float fliplr = 0.5F;     // The chance of swapping left and right.
  float flipud = 0;        // The chance of swapping top and bottom.
};

// Throws InvalidArgument for a strength out of range.
void check(const AugmentOptions& options);

struct AugmentInput {
  const LabelledImage* labelled;
  const Image* image;  // Its pixels, resized to fit the sample's square.
};

// Writes a sample of side x side RGB pixels from one input, centred, or from four, as a mosaic. Returns the labels that
// are still worth training on, in the sample's pixels.
std::vector<Label> augment(std::span<const AugmentInput> inputs, int side, const AugmentOptions& options,
                           Random& random, std::span<uint8_t> pixels);

}  // namespace berth::detect
