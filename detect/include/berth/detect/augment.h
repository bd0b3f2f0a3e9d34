// Training augmentation, as YOLOv8 and SSD do it. The geometry and the labels are worked out here, and compose_images
// makes the pixels.
#pragma once

#include <span>
#include <vector>

#include "berth/core/ops/compose.h"
#include "berth/core/random.h"
#include "berth/detect/dataset.h"

namespace berth::detect {

// How a single image comes to fill the square.
enum class Framing : uint8_t {
  kLetterbox,  // Centred on grey, in proportion.
  // SSD's: cropped so that a box overlaps the crop by a random least IoU, then stretched. A box stays if its centre
  // does.
  kRandomCrop,
};

// Ultralytics' names and defaults, where it has the option. Zero turns each off, and each stops at 1 unless noted.
struct AugmentOptions {
  float mosaic = 1;        // The chance that a sample is made of four images.
  float scale = 0.5F;      // Zooms by 1 - scale to 1 + scale. Stops at 0.99.
  float translate = 0.1F;  // Shifts by up to this part of the side.
  float hsv_h = 0.015F;    // Turns the hue by up to this part of the circle.
  float hsv_s = 0.7F;      // Multiplies the saturation by 1 - hsv_s to 1 + hsv_s.
  float hsv_v = 0.4F;      // The same for the value.
  float fliplr = 0.5F;     // The chance of swapping left and right.
  float flipud = 0;        // The chance of swapping top and bottom.
  float degrees = 0;       // Rotates by up to this angle either way. Stops at 180.
  float shear = 0;         // Shears along both axes by up to this many degrees. Stops at 45.
  float perspective = 0;   // Tilts: the scale changes by up to this much for each pixel. Stops at 0.001.
  float mixup = 0;         // The chance that a second sample is blended in, with its labels.
  float brightness = 0;    // Adds or takes up to this part of white.
  float contrast = 0;      // Multiplies the contrast by 1 - contrast to 1 + contrast.
  float expand = 0;        // The chance that a random crop is of the image on a canvas up to four times as wide.
  Framing framing = Framing::kLetterbox;
  float cutmix = 0;  // The chance that a rectangle of a second sample is pasted in, with its labels.
};

// SSDLite's recipe: random crops, colour changes and flips.
AugmentOptions ssd_augmentation();

// Throws InvalidArgument for a strength out of range.
void check(const AugmentOptions& options);

struct AugmentInput {
  const LabelledImage* labelled;
  const Image* image;  // Its pixels, at any size that is in proportion.
  ImageView view{};    // In RGB order. It stands in for a null `image`.

  ImageView pixels() const { return image != nullptr ? image->view() : view; }
};

// Samples that are decided and not yet drawn: the arguments of compose_images.
struct PlannedSamples {
  std::vector<uint8_t> sources;  // The parts of the inputs that show.
  std::vector<Composition> compositions;
};

// Adds to `planned` a sample of side x side pixels from one input, or from four as a mosaic. Unless `mixed` is empty, a
// second one from those inputs is blended in. Returns the labels that are still worth training on, in the sample's
// pixels.
std::vector<Label> plan_sample(std::span<const AugmentInput> inputs, std::span<const AugmentInput> mixed, int side,
                               const AugmentOptions& options, Random& random, PlannedSamples& planned);

// The same for a sample of any shape. Mosaics and random crops need a square one.
std::vector<Label> plan_sample(std::span<const AugmentInput> inputs, std::span<const AugmentInput> mixed,
                               ImageSize size, const AugmentOptions& options, Random& random, PlannedSamples& planned);

// CutMix. Plans a sample from `donors`, and pastes a random rectangle of it over the last of `planned`, where that has
// none of its `labels`. Adds the donors' labels of which a tenth or more shows. Does nothing if it finds no such place.
void paste_cutmix(std::span<const AugmentInput> donors, ImageSize size, const AugmentOptions& options, Random& random,
                  PlannedSamples& planned, std::vector<Label>& labels);

// Plans one sample, and writes its side x side RGB pixels.
std::vector<Label> augment(std::span<const AugmentInput> inputs, int side, const AugmentOptions& options,
                           Random& random, std::span<uint8_t> pixels);

}  // namespace berth::detect
