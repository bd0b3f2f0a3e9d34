#pragma once

#include <optional>
#include <span>
#include <string>

#include "berth/detect/box.h"
#include "berth/detect/image.h"

namespace berth::detect {

inline constexpr int kMaxLineWidth = 256;

struct DrawOptions {
  std::optional<int> line_width;  // In pixels. The text then grows with it, and not with the image.
  bool show_boxes = true;         // False draws nothing.
  bool show_labels = true;
  bool show_conf = true;
};

// Outlines each box in its class's colour, beside a tag with the class's name and the score. Lines and text grow with
// the image, and earlier boxes lie on top. A tag covers no small object and no earlier tag, and is left out if there is
// no room for it. A name may be in any script: what the built-in font lacks is drawn with an installed one, and if
// there is none, the tag has the class's number.
void draw_detections(Image& image, std::span<const Detection> detections, std::span<const std::string> class_names,
                     const DrawOptions& options = {});

// The same without scores.
void draw_labels(Image& image, std::span<const Label> labels, std::span<const std::string> class_names);

// Writes a line of white text across the top `height` rows, which it paints over.
void draw_caption(Image& image, std::string_view text, int height);

}  // namespace berth::detect
