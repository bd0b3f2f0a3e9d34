#include "berth/detect/draw.h"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <ranges>

#include "berth/host/error.h"
#include "detect/image/typesetter.h"
#include "host/require_range.h"

namespace berth::detect {
namespace {

using Colour = std::array<uint8_t, 3>;

// Hues a golden angle apart, so that neighbouring classes always differ.
Colour class_colour(int32_t class_id) {
  const double hue = std::fmod(0.6 + class_id * 0.381966, 1.0);
  Colour colour;
  for (int c = 0; c < 3; ++c) {
    const double sixths_away = 6 * std::abs(std::remainder(hue - c / 3.0, 1.0));
    colour[c] = std::lround(240 - 215 * std::clamp(sixths_away - 1, 0.0, 1.0));
  }
  return colour;
}

Colour ink_on(const Colour& ground) {
  const uint8_t level = 299 * ground[0] + 587 * ground[1] + 114 * ground[2] > 140'000 ? 0 : 255;
  return {level, level, level};
}

// Blends in a rectangle, leaving out what is outside the image. `coverage` has a byte a pixel, or is null for solid.
void paint(Image& image, int left, int top, ImageSize size, const Colour& colour, const uint8_t* coverage = nullptr) {
  for (int y = std::max(top, 0); y < std::min(top + size.height, image.height()); ++y) {
    for (int x = std::max(left, 0); x < std::min(left + size.width, image.width()); ++x) {
      const int alpha = coverage != nullptr ? coverage[(y - top) * size.width + x - left] : 255;
      uint8_t* pixel = image.at(x, y);
      for (int c = 0; c < 3; ++c) pixel[c] = (colour[c] * alpha + pixel[c] * (255 - alpha) + 127) / 255;
    }
  }
}

void write(Image& image, int left, int top, const TextMask& text, const Colour& colour) {
  paint(image, left, top, text.size, colour, text.coverage.data());
}

struct Rectangle {
  int left;
  int top;
  ImageSize size;
};

// The outer edge of a box's outline. The line lies inside a large box. It goes around a small one, and leaves a gap in
// even the smallest, so that the object and the box both stay visible.
Rectangle outline_of(const Box& unclipped, ImageSize image, int line) {
  const Box box = unclipped.clipped_to(image.bounds());
  const bool is_small = std::min(box.width(), box.height()) < static_cast<float>(8 * line);
  const auto span = [&](float from, float to, int room) {
    const int first = std::lround(from);
    const int length = std::lround(to) - first;
    const int drawn = is_small ? std::max(length, 2 * line) + 2 * line : length;
    return drawn > room ? std::pair(0, room) : std::pair(first - (drawn - length) / 2, drawn);
  };
  const auto [left, width] = span(box.x0, box.x1, image.width);
  const auto [top, height] = span(box.y0, box.y1, image.height);
  return {left, top, {width, height}};
}

void draw_outline(Image& image, const Rectangle& outline, int line, const Colour& colour) {
  const auto [left, top, size] = outline;
  for (const int y : {top, top + size.height - line}) paint(image, left, y, {size.width, line}, colour);
  for (const int x : {left, left + size.width - line}) paint(image, x, top, {line, size.height}, colour);
}

// Finds places for tags that cover neither a small object nor another tag.
class TagPlacer {
 public:
  explicit TagPlacer(ImageSize size) : size_(size), taken_(size.pixels()) {}

  void keep_clear(const Rectangle& area) {
    for_each_row(area, [](uint8_t* row, size_t length) { std::memset(row, 1, length); });
  }

  // Above the box, inside its top edge, below it, or beside it. Nothing if all those are taken.
  std::optional<Rectangle> place(const Rectangle& box, ImageSize tag) {
    const int right = box.left + box.size.width;
    const int bottom = box.top + box.size.height;
    for (const auto& [x, y] : {std::pair{box.left, box.top - tag.height},
                               {right - tag.width, box.top - tag.height},
                               {box.left, box.top},
                               {box.left, bottom},
                               {right - tag.width, bottom},
                               {right, box.top},
                               {box.left - tag.width, box.top}}) {
      const Rectangle area{std::max(0, std::min(x, size_.width - tag.width)),
                           std::max(0, std::min(y, size_.height - tag.height)), tag};
      bool is_free = true;
      for_each_row(area,
                   [&](uint8_t* row, size_t length) { is_free = is_free && std::memchr(row, 1, length) == nullptr; });
      if (!is_free) continue;
      keep_clear(area);
      return area;
    }
    return std::nullopt;
  }

 private:
  void for_each_row(const Rectangle& area, const auto& visit) {
    const int left = std::max(area.left, 0);
    const int length = std::min(area.left + area.size.width, size_.width) - left;
    for (int y = std::max(area.top, 0); length > 0 && y < std::min(area.top + area.size.height, size_.height); ++y) {
      visit(&taken_[int64_t{y} * size_.width + left], length);
    }
  }

  ImageSize size_;
  std::vector<uint8_t> taken_;  // For each pixel.
};

}  // namespace

void draw_detections(Image& image, std::span<const Detection> detections, std::span<const std::string> class_names,
                     const DrawOptions& options) {
  require_range("line_width", options.line_width.value_or(1), 1, kMaxLineWidth);
  for (const Detection& detection : detections) {
    if (detection.class_id < 0 || detection.class_id >= std::ssize(class_names) || std::isnan(detection.box.area())) {
      throw InvalidArgument(fmt::format("draw: a box has class {} and area {}, expected one of {} classes and a number",
                                        detection.class_id, detection.box.area(), class_names.size()));
    }
  }
  if (!options.show_boxes || detections.empty()) return;
  const int extent = (image.width() + image.height()) / 2;
  const int line = options.line_width.value_or(std::max(1, (extent + 150) / 350));
  const auto outline = [&](const Detection& each) { return outline_of(each.box, image.size(), line); };
  // All outlines come first, so that none crosses a tag.
  for (const Detection& detection : std::views::reverse(detections)) {
    draw_outline(image, outline(detection), line, class_colour(detection.class_id));
  }
  if (!options.show_labels) return;

  const int tag_height = std::max(14, options.line_width ? 9 * line : extent / 36);
  TagPlacer placer(image.size());
  for (const Detection& detection : detections) {
    // A tag would hide much of an object that is smaller than two tags.
    if (const Rectangle box = outline(detection); box.size.pixels() < int64_t{8} * tag_height * tag_height) {
      placer.keep_clear(box);
    }
  }
  Typesetter typesetter(tag_height);
  std::map<int32_t, TextMask> names;
  for (const Detection& detection : detections) {
    const int32_t id = detection.class_id;
    const auto [entry, is_new] = names.try_emplace(id);
    if (is_new) entry->second = typesetter.set(class_names[id], fmt::format("class {}", id));
    const TextMask& name = entry->second;
    // The score is set separately, so that it also follows a name that runs from right to left.
    const TextMask score = typesetter.set(options.show_conf ? fmt::format(" {:.2f}", detection.score) : "");
    const std::optional<Rectangle> tag =
        placer.place(outline(detection), {name.size.width + score.size.width + 2 * line, tag_height});
    if (!tag) continue;
    const Colour colour = class_colour(id);
    paint(image, tag->left, tag->top, tag->size, colour);
    write(image, tag->left + line, tag->top, name, ink_on(colour));
    write(image, tag->left + line + name.size.width, tag->top, score, ink_on(colour));
  }
}

void draw_labels(Image& image, std::span<const Label> labels, std::span<const std::string> class_names) {
  std::vector<Detection> boxes;
  for (const Label& label : labels) boxes.push_back({label.box, label.class_id});
  draw_detections(image, boxes, class_names, {.show_conf = false});
}

void draw_caption(Image& image, std::string_view text, int height) {
  if (height < 1 || height > image.height()) {
    throw InvalidArgument(fmt::format("draw_caption: the height is {}, expected 1 to {}", height, image.height()));
  }
  paint(image, 0, 0, {image.width(), height}, {40, 44, 52});
  write(image, height / 4, 0, Typesetter(height).set(text, "?"), {255, 255, 255});
}

}  // namespace berth::detect
