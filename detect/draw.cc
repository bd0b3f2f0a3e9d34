#include "berth/detect/draw.h"

#include <fmt/core.h>
#include <stb_truetype.h>

#include <array>
#include <cmath>

#include "berth/allocator/error.h"
#include "files.h"

// The font is built in, so that the library draws the same on a machine that has none.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    ".hidden berth_detect_font\n"
    ".globl berth_detect_font\n"
    "berth_detect_font: .incbin \"" BERTH_FONT
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const unsigned char berth_detect_font[];

namespace berth::detect {
namespace {

using Colour = std::array<uint8_t, 3>;

constexpr size_t kMaxTagCharacters = 60;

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

class Font {
 public:
  explicit Font(int height) : height_(height) {
    stbtt_InitFont(&info_, berth_detect_font, 0);
    scale_ = stbtt_ScaleForPixelHeight(&info_, static_cast<float>(height));
    int ascent = 0;
    stbtt_GetFontVMetrics(&info_, &ascent, nullptr, nullptr);
    baseline_ = std::lround(ascent * scale_);
  }

  ImageSize measure(const std::wstring& text) const {
    int width = 0;
    for (const wchar_t point : text) width += advance(point);
    return {width, height_};
  }

  void write(Image& image, int left, int top, const std::wstring& text, const Colour& colour) const {
    for (const wchar_t point : text) {
      ImageSize size;
      int x = 0;
      int y = 0;
      uint8_t* glyph = stbtt_GetCodepointBitmap(&info_, scale_, scale_, point, &size.width, &size.height, &x, &y);
      if (glyph != nullptr) paint(image, left + x, top + baseline_ + y, size, colour, glyph);
      stbtt_FreeBitmap(glyph, nullptr);
      left += advance(point);
    }
  }

 private:
  int advance(wchar_t point) const {
    int units = 0;
    stbtt_GetCodepointHMetrics(&info_, point, &units, nullptr);
    return std::lround(units * scale_);
  }

  stbtt_fontinfo info_{};
  int height_;
  float scale_;
  int baseline_;
};

void draw(Image& image, std::span<const Detection> detections, std::span<const std::string> class_names, bool scores) {
  for (const Detection& detection : detections) {
    if (detection.class_id < 0 || detection.class_id >= std::ssize(class_names) || std::isnan(detection.box.area())) {
      throw InvalidArgument(fmt::format("draw: a box has class {} and area {}, expected one of {} classes and a number",
                                        detection.class_id, detection.box.area(), class_names.size()));
    }
  }
  const int extent = (image.width() + image.height()) / 2;
  const int line = std::max(1, (extent + 150) / 350);
  const Font font(std::max(11, extent / 36));

  // All outlines first, so that none crosses a tag.
  for (const bool tags : {false, true}) {
    for (auto it = detections.rbegin(); it != detections.rend(); ++it) {
      const Colour colour = class_colour(it->class_id);
      const Box box = it->box.clipped_to(image.size().bounds());
      const int left = std::lround(box.x0);
      const int top = std::lround(box.y0);
      if (!tags) {
        const int width = std::max<int>(line, std::lround(box.x1) - left);
        const int height = std::max<int>(line, std::lround(box.y1) - top);
        for (const int y : {top, top + height - line}) paint(image, left, y, {width, line}, colour);
        for (const int x : {left, left + width - line}) paint(image, x, top, {line, height}, colour);
        continue;
      }
      std::wstring text = decode_utf8(class_names[it->class_id]).value_or(L"?").substr(0, kMaxTagCharacters);
      for (const char c : scores ? fmt::format(" {:.2f}", it->score) : "") text += c;
      ImageSize tag = font.measure(text);
      tag.width += 2 * line;
      const int x = std::max(0, std::min(left, image.width() - tag.width));
      const int y = top >= tag.height ? top - tag.height : top;
      paint(image, x, y, tag, colour);
      font.write(image, x + line, y, text, ink_on(colour));
    }
  }
}

}  // namespace

void draw_detections(Image& image, std::span<const Detection> detections, std::span<const std::string> class_names) {
  draw(image, detections, class_names, true);
}

void draw_labels(Image& image, std::span<const Label> labels, std::span<const std::string> class_names) {
  std::vector<Detection> boxes;
  for (const Label& label : labels) boxes.push_back({label.box, label.class_id});
  draw(image, boxes, class_names, false);
}

}  // namespace berth::detect
