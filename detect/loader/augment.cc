#include "berth/detect/augment.h"

#include <fmt/core.h>

#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "berth/host/error.h"

namespace berth::detect {
namespace {

// After the warp, a box must be this large, this much of it must be left, and it must be no thinner than this.
constexpr float kMinSide = 2;
constexpr float kMinVisible = 0.1F;
constexpr float kMaxAspect = 100;

Box warp(const Box& box, const Homography& map) {
  const Rectangle to = map.bounds_of({box.x0, box.y0, box.x1, box.y1});
  return {static_cast<float>(to.x0), static_cast<float>(to.y0), static_cast<float>(to.x1), static_cast<float>(to.y1)};
}

// Takes an image of size `from` onto the box.
Homography onto(const Box& box, ImageSize from) {
  return Homography::shift(box.x0, box.y0) *
         Homography::scale(double{box.width()} / from.width, double{box.height()} / from.height);
}

bool has_centre_in(const Box& box, const Box& window) {
  const float x = (box.x0 + box.x1) / 2;
  const float y = (box.y0 + box.y1) / 2;
  return x > window.x0 && x < window.x1 && y > window.y0 && y < window.y1;
}

// The inputs on a rectangle of grey that is never stored. What lies beyond it is cut off.
struct Canvas {
  ImageSize size;
  std::vector<Box> places;
  bool keeps_only_centres = false;
};

Box place_at(int x, int y, ImageSize size) { return warp(size.bounds(), Homography::shift(x, y)); }

Canvas letterboxed(const AugmentInput& input, ImageSize canvas) {
  const ImageSize size = fit_within(input.pixels().size, canvas);
  return {canvas, {place_at((canvas.width - size.width) / 2, (canvas.height - size.height) / 2, size)}};
}

// The four meet at a random point of the canvas's middle half.
Canvas mosaic(std::span<const AugmentInput> inputs, int side, Random& random) {
  const int x = side / 2 + static_cast<int>(random.below(side));
  const int y = side / 2 + static_cast<int>(random.below(side));
  Canvas canvas{{2 * side, 2 * side}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ImageSize size = fit_within(inputs[i].pixels().size, {side, side});
    canvas.places.push_back(place_at(i % 2 == 0 ? x - size.width : x, i < 2 ? y - size.height : y, size));
  }
  return canvas;
}

// A box of the given size at a random place, either within `other` or around it.
Box slide(const Box& other, float width, float height, Random& random) {
  const float x = other.x0 + random.uniform() * (other.width() - width);
  const float y = other.y0 + random.uniform() * (other.height() - height);
  return {x, y, x + width, y + height};
}

Box random_window(const LabelledImage& labelled, float expand, Random& random) {
  constexpr std::array kLeastIous = {0.0F, 0.1F, 0.3F, 0.5F, 0.7F, 0.9F};
  constexpr int kTrials = 50;
  const Box image = labelled.size.bounds();
  const float expansion = random.chance(expand) ? random.uniform(1, 4) : 1;
  const Box whole = slide(image, image.width() * expansion, image.height() * expansion, random);
  // One more choice than there are thresholds keeps the whole.
  for (size_t choice = 0; (choice = random.below(kLeastIous.size() + 1)) < kLeastIous.size();) {
    for (int trial = 0; trial < kTrials; ++trial) {
      const float width = whole.width() * random.uniform(0.3F, 1);
      const float height = whole.height() * random.uniform(0.3F, 1);
      if (width > 2 * height || height > 2 * width) continue;
      const Box window = slide(whole, width, height, random);
      const auto suits = [&](const Label& label) {
        const float shared = label.box.clipped_to(window).area();
        return !label.crowd && has_centre_in(label.box, window) &&
               shared >= kLeastIous[choice] * (label.box.area() + window.area() - shared);
      };
      if (labelled.labels.empty() || std::any_of(labelled.labels.begin(), labelled.labels.end(), suits)) return window;
    }
  }
  return whole;
}

Canvas cropped(const AugmentInput& input, int side, float expand, Random& random) {
  const Homography stretch = onto(random_window(*input.labelled, expand, random), {side, side}).inverse();
  return {{side, side}, {warp(input.labelled->size.bounds(), stretch)}, true};
}

// From the canvas to the sample.
Homography random_warp(ImageSize canvas, ImageSize sample, const AugmentOptions& options, Random& random) {
  constexpr double kRadians = std::numbers::pi / 180;
  const auto either_way = [&](double strength) { return random.uniform(-1, 1) * strength; };
  const auto mirror = [&](float chance) { return random.chance(chance) ? -1.0 : 1.0; };
  // Braces fix the order of the draws.
  const Homography tilt{{1, 0, 0, 0, 1, 0, either_way(options.perspective), either_way(options.perspective), 1}};
  const double zoom = 1 + either_way(options.scale);
  const double angle = either_way(options.degrees) * kRadians;
  const double cosine = zoom * std::cos(angle);
  const double sine = zoom * std::sin(angle);
  const Homography turn{{cosine, sine, 0, -sine, cosine, 0, 0, 0, 1}};
  const auto slope = [&] { return std::tan(either_way(options.shear) * kRadians); };
  const Homography shear{{1, slope(), 0, slope(), 1, 0, 0, 0, 1}};
  const auto centre = [&](int side) { return side * (0.5 + either_way(options.translate)); };
  const Homography flip_and_shift{
      {mirror(options.fliplr), 0, centre(sample.width), 0, mirror(options.flipud), centre(sample.height), 0, 0, 1}};
  return flip_and_shift * shear * turn * tilt * Homography::shift(-canvas.width / 2.0, -canvas.height / 2.0);
}

// Appends the part of `image` that sampling within `region` reads, unless that is only a sliver.
void add_patch(const ImageView& image, const Box& region, const Homography& to_sample, float weight,
               PlannedSamples& planned) {
  const Box part =
      Box{std::floor(region.x0) - 1, std::floor(region.y0) - 1, std::ceil(region.x1) + 1, std::ceil(region.y1) + 1}
          .clipped_to(image.size.bounds());
  const ImagePatch patch{std::ssize(planned.sources), static_cast<int>(part.width()), static_cast<int>(part.height()),
                         to_sample * Homography::shift(part.x0, part.y0), weight};
  if (patch.width < 2 || patch.height < 2) return;
  for (int y = 0; y < patch.height; ++y) {
    const uint8_t* row = image.row(static_cast<int>(part.y0) + y) + 3 * static_cast<int64_t>(part.x0);
    planned.sources.insert(planned.sources.end(), row, row + 3 * patch.width);
  }
  planned.compositions.back().patches.push_back(patch);
}

bool worth_keeping(const Box& visible, const Box& whole) {
  const float shorter = std::min(visible.width(), visible.height());
  const float longer = std::max(visible.width(), visible.height());
  return shorter > kMinSide && visible.area() > kMinVisible * whole.area() && longer < kMaxAspect * shorter;
}

void add_layer(std::span<const AugmentInput> inputs, float weight, ImageSize size, const AugmentOptions& options,
               Random& random, PlannedSamples& planned, std::vector<Label>& labels) {
  const int side = std::min(size.width, size.height);
  if ((inputs.size() != 1 && inputs.size() != 4) || side < 1) {
    throw InvalidArgument(fmt::format("augment: got {} inputs and a side of {}, expected 1 or 4 and a positive side",
                                      inputs.size(), side));
  }
  if (size.width != size.height && (inputs.size() == 4 || options.framing == Framing::kRandomCrop)) {
    throw InvalidArgument(fmt::format("augment: got a size of {}x{}, expected a square for a mosaic or a random crop",
                                      size.width, size.height));
  }
  const Canvas canvas = inputs.size() == 4                        ? mosaic(inputs, side, random)
                        : options.framing == Framing::kRandomCrop ? cropped(inputs[0], side, options.expand, random)
                                                                  : letterboxed(inputs[0], size);
  const Homography to_sample = random_warp(canvas.size, size, options, random);
  const Box canvas_bounds = canvas.size.bounds();
  const Box sample_bounds = size.bounds();
  const Box shown = warp(sample_bounds, to_sample.inverse()).clipped_to(canvas_bounds);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const LabelledImage* labelled = inputs[i].labelled;
    const ImageView image = inputs[i].pixels();
    if (image.order != ChannelOrder::kRgb) throw InvalidArgument("augment: got an input in BGR order, expected RGB");
    const Homography to_canvas = onto(canvas.places[i], image.size);
    add_patch(image, warp(shown, to_canvas.inverse()), to_sample * to_canvas, weight, planned);
    const Homography label_to_canvas = onto(canvas.places[i], labelled->size);
    for (Label label : labelled->labels) {
      const Box on_canvas = warp(label.box, label_to_canvas);
      if (label.crowd || (canvas.keeps_only_centres && !has_centre_in(on_canvas, canvas_bounds))) continue;
      const Box whole = warp(on_canvas.clipped_to(canvas_bounds), to_sample);
      label.box = whole.clipped_to(sample_bounds);
      if (worth_keeping(label.box, whole)) labels.push_back(label);
    }
  }
}

// Beta(32, 32), which is how the median of 63 uniform numbers is distributed.
float mixup_share(Random& random) {
  std::array<float, 63> draws;
  for (float& draw : draws) draw = random.uniform();
  std::nth_element(draws.begin(), draws.begin() + 31, draws.end());
  return draws[31];
}

// A rectangle of whole pixels that covers a random part of the sample's area, and none of its labels.
std::optional<Box> free_rectangle(ImageSize size, const std::vector<Label>& labels, Random& random) {
  constexpr int kTrials = 3;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Box all = size.bounds();
    const float reach = std::sqrt(random.uniform()) / 2;
    const float x = random.uniform(0, all.x1);
    const float y = random.uniform(0, all.y1);
    const Box cut = Box{std::floor(x - reach * all.x1), std::floor(y - reach * all.y1), std::ceil(x + reach * all.x1),
                        std::ceil(y + reach * all.y1)}
                        .clipped_to(all);
    const auto is_covered = [&cut](const Label& label) { return label.box.clipped_to(cut).area() > 0; };
    if (std::ranges::none_of(labels, is_covered)) return cut;
  }
  return std::nullopt;
}

// The pixels of the last planned sample, before its colour change.
Image uncoloured(const PlannedSamples& planned, ImageSize size) {
  const Composition plain{planned.compositions.back().patches};
  Image image(size);
  compose_images(planned.sources, std::span(&plain, 1), {size.height, size.width, kPaddingGrey},
                 std::span(image.at(0, 0), image.bytes().size()));
  return image;
}

}  // namespace

AugmentOptions ssd_augmentation() {
  return {.mosaic = 0,
          .scale = 0,
          .translate = 0,
          .hsv_h = 0.05F,
          .hsv_s = 0.5F,
          .hsv_v = 0,
          .brightness = 0.125F,
          .contrast = 0.5F,
          .framing = Framing::kRandomCrop};
}

void check(const AugmentOptions& options) {
  const auto require = [](std::string_view name, float value, float limit = 1) {
    if (!(value >= 0 && value <= limit)) {
      throw InvalidArgument(fmt::format("augment: {} is {}, expected 0 to {}", name, value, limit));
    }
  };
  require("mosaic", options.mosaic);
  require("scale", options.scale, 0.99F);
  require("translate", options.translate);
  require("hsv_h", options.hsv_h);
  require("hsv_s", options.hsv_s);
  require("hsv_v", options.hsv_v);
  require("fliplr", options.fliplr);
  require("flipud", options.flipud);
  require("degrees", options.degrees, 180);
  require("shear", options.shear, 45);
  require("perspective", options.perspective, 0.001F);
  require("mixup", options.mixup);
  require("cutmix", options.cutmix);
  require("brightness", options.brightness);
  require("contrast", options.contrast);
  require("expand", options.expand);
}

std::vector<Label> plan_sample(std::span<const AugmentInput> inputs, std::span<const AugmentInput> mixed, int side,
                               const AugmentOptions& options, Random& random, PlannedSamples& planned) {
  return plan_sample(inputs, mixed, ImageSize{side, side}, options, random, planned);
}

std::vector<Label> plan_sample(std::span<const AugmentInput> inputs, std::span<const AugmentInput> mixed,
                               ImageSize size, const AugmentOptions& options, Random& random, PlannedSamples& planned) {
  check(options);
  const auto change = [&](float strength) { return random.uniform(-1, 1) * strength; };
  planned.compositions.push_back(
      {.colour = {change(options.hsv_h), 1 + change(options.hsv_s), 1 + change(options.hsv_v),
                  1 + change(options.contrast), 255 * change(options.brightness)}});
  const float share = mixed.empty() ? 1 : mixup_share(random);
  std::vector<Label> labels;
  add_layer(inputs, share, size, options, random, planned, labels);
  if (!mixed.empty()) add_layer(mixed, 1 - share, size, options, random, planned, labels);
  return labels;
}

void paste_cutmix(std::span<const AugmentInput> donors, ImageSize size, const AugmentOptions& options, Random& random,
                  PlannedSamples& planned, std::vector<Label>& labels) {
  if (planned.compositions.empty()) throw InvalidArgument("paste_cutmix: got no planned sample to paste into");
  const std::optional<Box> cut = free_rectangle(size, labels, random);
  if (!cut) return;
  PlannedSamples donor;
  const size_t own_labels = labels.size();
  for (Label label : plan_sample(donors, {}, size, options, random, donor)) {
    const Box whole = std::exchange(label.box, label.box.clipped_to(*cut));
    if (worth_keeping(label.box, whole)) labels.push_back(label);
  }
  if (labels.size() == own_labels) return;

  // Patches cannot hide one another, so both samples are drawn here, and the result becomes the only patch.
  Image image = uncoloured(planned, size);
  const Image pasted = uncoloured(donor, size);
  const auto left = static_cast<int>(cut->x0);
  for (auto y = static_cast<int>(cut->y0); y < static_cast<int>(cut->y1); ++y) {
    std::copy_n(pasted.at(left, y), 3 * static_cast<int>(cut->width()), image.at(left, y));
  }
  std::vector<ImagePatch>& patches = planned.compositions.back().patches;
  if (!patches.empty()) planned.sources.resize(patches.front().offset);
  patches.clear();
  add_patch(image.view(), size.bounds(), {}, 1, planned);
}

std::vector<Label> augment(std::span<const AugmentInput> inputs, int side, const AugmentOptions& options,
                           Random& random, std::span<uint8_t> pixels) {
  PlannedSamples planned;
  std::vector<Label> labels = plan_sample(inputs, {}, side, options, random, planned);
  compose_images(planned.sources, planned.compositions, {side, side, kPaddingGrey}, pixels);
  return labels;
}

}  // namespace berth::detect
