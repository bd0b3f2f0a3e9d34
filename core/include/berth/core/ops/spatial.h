// Ops on NHWC images. `into` is optional memory for the result, such as a channel slice of the buffer that concat()
// will return.
#pragma once

#include "berth/core/ops/convolution.h"

namespace berth {

struct MaxPoolOptions {
  Size2 size = 2;     // At most 16.
  Size2 stride = 0;   // Zero means `size`.
  Size2 padding = 0;  // At most half of `size`.
  Tensor into;
  bool ceil_mode = false;  // Keeps a last window that starts in the image and overhangs the padding.
};

// The gradient goes to the first maximum of each window.
Tensor max_pool2d(const Tensor& x, const MaxPoolOptions& options = {});

// As MaxPoolOptions, with a size of up to 16,384.
struct AvgPoolOptions {
  Size2 size = 2;
  Size2 stride = 0;
  Size2 padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

Tensor avg_pool2d(const Tensor& x, const AvgPoolOptions& options = {});
// Chooses windows that give a result of `size`. This is also PyTorch's "area" interpolation.
Tensor adaptive_avg_pool2d(const Tensor& x, Size2 size);

// PyTorch's "nearest", and its "bilinear" without and with align_corners. None smooths an image that it shrinks.
enum class Interpolation : uint8_t { kNearest, kBilinear, kBilinearAlignCorners };

Tensor resize(const Tensor& x, Size2 size, Interpolation interpolation = Interpolation::kBilinear);

// Repeats each pixel `factor` times along both axes.
Tensor upsample_nearest(const Tensor& x, int factor, const Tensor& into = {});

// From [N, H, W, C * factor^2] to [N, H * factor, W * factor, C], and back. The channels are in PyTorch's order.
Tensor pixel_shuffle(const Tensor& x, int factor);
Tensor pixel_unshuffle(const Tensor& x, int factor);

struct GridSampleOptions {
  enum Mode : uint8_t { kBilinear, kNearest };
  enum Padding : uint8_t { kZeros, kBorder, kReflection };
  Mode mode = kBilinear;
  Padding padding = kZeros;
  bool align_corners = false;  // Whether -1 and 1 are the centres of the outer pixels, and not their outer edges.
};

// Samples x[N, H, W, C] at the points of grid[N, H', W', 2], to [N, H', W', C]. A point is x and then y, from -1 at the
// image's left or top to 1 at its right or bottom. The grid may have another floating dtype, and has a gradient too.
Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options = {});

}  // namespace berth
