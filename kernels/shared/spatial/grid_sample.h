// Samples packed NHWC images at given points. FindTaps gives each point its pixels and their weights, which the other
// kernels here, and the scatter that gives the images' gradient, then read.
#pragma once

#include "kernels/shared/elementwise/math.h"

namespace berth::kernels {

enum class GridPadding : uint8_t { kZeros, kBorder, kReflection };

// Where points lie along one axis of an image.
struct GridAxis {
  int size = 0;
  bool align_corners = false;
  GridPadding padding = GridPadding::kZeros;

  // In pixels, from -2 to size + 1. `slope` gets its derivative. NaN lies before the image.
  template <class L>
  BERTH_KERNEL L pixel(L coordinate, L& slope) const {
    const auto last = static_cast<float>(size - 1);
    const float extent = align_corners ? last : last + 1;
    const L edge(align_corners ? 0.0F : -0.5F);
    slope = L(extent / 2);
    L at = (coordinate + L(1.0F)) * slope;
    if (padding == GridPadding::kReflection && extent > 0) {
      const L period(2 * extent);
      at = at - period * round_nearest(at / period);
      slope = if_greater(L(0.0F), at, -slope, slope);
      at = abs(at);
    }
    at = at + edge;
    if (padding == GridPadding::kZeros) return min(max(L(-2.0F), at), L(last + 2));
    slope = if_greater(at, L(0.0F), if_greater(L(last), at, slope, L(0.0F)), L(0.0F));
    return min(max(L(0.0F), at), L(last));
  }
};

// A point's pixels within its image, or -1 outside, and their weights. There is one of each for the nearest pixel, and
// otherwise there are four: two above, and then two below.
struct GridTaps {
  int32_t* pixels = nullptr;
  float* weights = nullptr;
  int count = 4;
};

// Its columns are the points of all images.
struct FindTaps : MapKernel {
  static constexpr bool kGathers = true;

  const float* grid = nullptr;
  GridAxis across;
  GridAxis down;
  GridTaps taps;

  BERTH_KERNEL bool repeatable() const { return true; }

  template <class L>
  BERTH_KERNEL void map(int64_t /*row*/, int64_t col) const {
    constexpr int kCount = kWidth<L>;
    float starts[2][kCount];
    float shares[2][kCount];
    BERTH_UNROLL for (int axis = 0; axis < 2; ++axis) {
      L slope;
      const L at =
          (axis == 0 ? across : down).pixel(generate<L>([&](int i) { return grid[2 * (col + i) + axis]; }), slope);
      const L start = taps.count == 1 ? round_nearest(at) : round_down(at);
      store(starts[axis], 0, start);
      store(shares[axis], 0, at - start);
    }
    const auto pixel = [width = across.size, height = down.size](int x, int y) {
      const bool inside = (static_cast<unsigned>(x) < static_cast<unsigned>(width)) &
                          (static_cast<unsigned>(y) < static_cast<unsigned>(height));
      return inside ? static_cast<int>(static_cast<unsigned>(y) * width + x) : -1;
    };
    int32_t* const pixels = taps.pixels + col * taps.count;
    float* const weights = taps.weights + col * taps.count;
    if (taps.count == 1) {
      for (int i = 0; i < kCount; ++i) {
        pixels[i] = pixel(static_cast<int>(starts[0][i]), static_cast<int>(starts[1][i]));
        weights[i] = 1;
      }
      return;
    }
    for (int i = 0; i < kCount; ++i) {
      BERTH_UNROLL for (int tap = 0; tap < 4; ++tap) {
        pixels[4 * i + tap] = pixel(static_cast<int>(starts[0][i]) + tap % 2, static_cast<int>(starts[1][i]) + tap / 2);
        weights[4 * i + tap] =
            (tap % 2 == 1 ? shares[0][i] : 1 - shares[0][i]) * (tap / 2 == 1 ? shares[1][i] : 1 - shares[1][i]);
      }
    }
  }
};

// The images and the points of one call. Rows are the points, and columns the channels.
struct SampledImages {
  Buffer x;
  uint32_t pixels = 0;  // In one image.
  uint32_t points = 0;  // For one image.
  GridTaps taps;

  BERTH_KERNEL int64_t first_pixel(int64_t point) const {
    return int64_t{static_cast<uint32_t>(point) / points} * pixels;
  }
};

struct GridSample : MapKernel {
  SampledImages in;
  Buffer y;

  struct Point {
    int64_t index;
    int64_t first_pixel;
  };

  BERTH_KERNEL bool repeatable() const { return true; }
  BERTH_KERNEL Point locate(int64_t row) const { return {row, in.first_pixel(row)}; }

  template <class L>
  BERTH_KERNEL void map(const Point& point, int64_t col) const {
    using V = std::conditional_t<kWidth<L> == 1, float, L>;
    V sum(0.0F);
    for (int64_t tap = point.index * in.taps.count; tap < (point.index + 1) * in.taps.count; ++tap) {
      const int32_t pixel = in.taps.pixels[tap];
      if (pixel >= 0) sum = sum + load<V>(in.x, (point.first_pixel + pixel) * cols + col) * V(in.taps.weights[tap]);
    }
    store(y, point.index * cols + col, sum);
  }
};

// For four taps. `dgrid` is packed, with two values for each point.
struct GridGradient : RowKernel {
  SampledImages in;
  const float* grid = nullptr;
  GridAxis across;
  GridAxis down;
  Buffer dy;
  float* dgrid = nullptr;

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const int64_t first_pixel = in.first_pixel(row);
    const int32_t* const pixels = in.taps.pixels + 4 * row;
    const float* const weights = in.taps.weights + 4 * row;
    // Along an axis, the change from the taps before to those after, weighted along the other axis.
    BERTH_KEEP_LOOP for (int axis = 0; axis < 2; ++axis) {
      const int along = axis == 0 ? 1 : 2;
      const int aside = 3 - along;
      const float near = weights[0] + weights[along];
      const float far = weights[aside] + weights[3];
      const float total = sum_over(group, cols, [&]<class L>(L /*lane*/, int64_t col) {
        const auto value = [&](int tap) {
          return pixels[tap] >= 0 ? load<L>(in.x, (first_pixel + pixels[tap]) * cols + col) : L(0.0F);
        };
        return load<L>(dy, row * cols + col) *
               ((value(along) - value(0)) * L(near) + (value(3) - value(aside)) * L(far));
      });
      float slope = 0;
      (axis == 0 ? across : down).pixel(grid[2 * row + axis], slope);
      if (group.leads()) dgrid[2 * row + axis] = total * slope;
    }
  }
};

BERTH_KERNEL_FAMILY(GridSampleKernels, FindTaps, GridSample, GridGradient);

}  // namespace berth::kernels
