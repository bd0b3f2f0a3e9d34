#include "berth/detect/augment.h"

#include <fmt/core.h>

#include "berth/allocator/error.h"
#include "compose.h"

namespace berth::detect {
namespace {

constexpr float kMaxScale = 0.99F;

// After the warp, a box must be this large, this much of it must be left, and it must be no thinner than this.
constexpr float kMinSide = 2;
constexpr float kMinVisible = 0.1F;
constexpr float kMaxAspect = 100;

Tile place_tile(const Image& image, int x, int y, int canvas) {
  return {.image = &image,
          .origin_x = x,
          .origin_y = y,
          .x0 = std::max(x, 0),
          .y0 = std::max(y, 0),
          .x1 = std::min(x + image.width(), canvas),
          .y1 = std::min(y + image.height(), canvas)};
}

// One image sits in the middle of the canvas. Four meet at a random point of its middle half.
std::vector<Tile> place_tiles(std::span<const AugmentInput> inputs, int canvas, Random& random) {
  if (inputs.size() == 1) {
    const Image& image = *inputs[0].image;
    return {place_tile(image, (canvas - image.width()) / 2, (canvas - image.height()) / 2, canvas)};
  }
  const int x = canvas / 4 + static_cast<int>(random.below(canvas / 2));
  const int y = canvas / 4 + static_cast<int>(random.below(canvas / 2));
  std::vector<Tile> tiles;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Image& image = *inputs[i].image;
    tiles.push_back(place_tile(image, i % 2 == 0 ? x - image.width() : x, i < 2 ? y - image.height() : y, canvas));
  }
  return tiles;
}

AxisMap draw_axis(int canvas, int side, float zoom, float translate, float flip, Random& random) {
  const float centre = side * (0.5F + random.uniform(-1, 1) * translate);
  const float scale = random.chance(flip) ? -zoom : zoom;
  return {scale, centre - scale * canvas / 2};
}

Box warp(const Box& box, AxisMap x, AxisMap y) {
  return {std::min(x(box.x0), x(box.x1)), std::min(y(box.y0), y(box.y1)), std::max(x(box.x0), x(box.x1)),
          std::max(y(box.y0), y(box.y1))};
}

bool worth_keeping(const Box& visible, const Box& whole) {
  const float shorter = std::min(visible.width(), visible.height());
  const float longer = std::max(visible.width(), visible.height());
  return shorter > kMinSide && visible.area() > kMinVisible * whole.area() && longer < kMaxAspect * shorter;
}

}  // namespace

void check(const AugmentOptions& options) {
  const auto require = [](std::string_view name, float value, float limit = 1) {
    if (!(value >= 0 && value <= limit)) {
      throw InvalidArgument(fmt::format("augment: {} is {}, expected 0 to {}", name, value, limit));
    }
  };
  require("mosaic", options.mosaic);
  require("scale", options.scale, kMaxScale);
  require("translate", options.translate);
  require("hsv_h", options.hsv_h);
  require("hsv_s", options.hsv_s);
  require("hsv_v", options.hsv_v);
  require("fliplr", options.fliplr);
  require("flipud", options.flipud);
}

std::vector<Label> augment(std::span<const AugmentInput> inputs, int side, const AugmentOptions& options,
                           Random& random, std::span<uint8_t> pixels) {
  check(options);
  const ImageSize size{side, side};
  if ((inputs.size() != 1 && inputs.size() != 4) || side < 1 || std::ssize(pixels) != size.pixels() * 3) {
    throw InvalidArgument(
        fmt::format("augment: got {} inputs and {} bytes for a side of {}, expected 1 or 4 and side x side x 3",
                    inputs.size(), pixels.size(), side));
  }
  const int canvas = inputs.size() == 1 ? side : 2 * side;
  const std::vector<Tile> tiles = place_tiles(inputs, canvas, random);
  const auto gain = [&](float strength) { return 1 + random.uniform(-1, 1) * strength; };
  const float zoom = gain(options.scale);
  const AxisMap x_map = draw_axis(canvas, side, zoom, options.translate, options.fliplr, random);
  const AxisMap y_map = draw_axis(canvas, side, zoom, options.translate, options.flipud, random);
  const ColourChange colour{gain(options.hsv_h) - 1, gain(options.hsv_s), gain(options.hsv_v)};
  compose(tiles, x_map, y_map, colour, side, pixels.data());

  std::vector<Label> labels;
  const Box canvas_bounds = ImageSize{canvas, canvas}.bounds();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const LabelledImage& labelled = *inputs[i].labelled;
    const Tile& tile = tiles[i];
    const AxisMap x_tile{static_cast<float>(tile.image->width()) / labelled.size.width,
                         static_cast<float>(tile.origin_x)};
    const AxisMap y_tile{static_cast<float>(tile.image->height()) / labelled.size.height,
                         static_cast<float>(tile.origin_y)};
    for (Label label : labelled.labels) {
      const Box whole = warp(warp(label.box, x_tile, y_tile).clipped_to(canvas_bounds), x_map, y_map);
      label.box = whole.clipped_to(size.bounds());
      if (!label.crowd && worth_keeping(label.box, whole)) labels.push_back(label);
    }
  }
  return labels;
}

}  // namespace berth::detect
