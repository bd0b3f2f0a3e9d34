// The pixels of an augmented sample, in one pass over the output.
#pragma once

#include <span>

#include "berth/detect/image.h"

namespace berth::detect {

// A rectangle of an image, laid on an endless grey canvas that is never stored. The pixel at (x, y) of the canvas is
// the image's (x - origin_x, y - origin_y), for x0 <= x < x1 and y0 <= y < y1.
struct Tile {
  const Image* image;
  int origin_x, origin_y;
  int x0, y0, x1, y1;
};

// From the canvas to the sample, along one axis. A negative scale flips it.
struct AxisMap {
  float scale;
  float shift;

  float operator()(float canvas) const { return canvas * scale + shift; }
};

struct ColourChange {
  float hue_turn;  // In whole turns, from -1 to 1.
  float saturation_gain;
  float value_gain;
};

// Samples the canvas bilinearly into side x side RGB pixels, and changes their colour.
void compose(std::span<const Tile> tiles, AxisMap x_map, AxisMap y_map, const ColourChange& colour, int side,
             uint8_t* out);

}  // namespace berth::detect
