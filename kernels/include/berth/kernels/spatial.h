// Pooling and upsampling of NHWC images. Rows are the pixels that a kernel writes; gradients are gathers.
#pragma once

#include "berth/kernels/lane.h"
#include "berth/kernels/type_list.h"

namespace berth::kernels {

struct Pixel {
  int image = 0;
  int y = 0;
  int x = 0;
};

// The size of each image in a batch that holds fewer than 2^31 pixels.
struct Extent {
  int height = 0;
  int width = 0;

  BERTH_KERNEL Pixel pixel(int64_t row) const {
    const int line = static_cast<int>(row) / width;
    return {line / height, line % height, static_cast<int>(row) % width};
  }
  BERTH_KERNEL int64_t row(int image, int y, int x) const { return (image * height + y) * width + x; }
};

struct PoolWindow {
  Extent in;
  Extent out;
  int size = 1;
  int stride = 1;
  int padding = 0;
};

// `winner` is optional. It gets the position in the window of the first maximum, counted row by row.
struct MaxPool : MapKernel {
  PoolWindow window;
  Matrix x;
  Matrix y;
  Matrix winner;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const Pixel at = window.out.pixel(row);
    const int top = at.y * window.stride - window.padding;
    const int left = at.x * window.stride - window.padding;
    const int first_i = top < 0 ? -top : 0;
    const int first_j = left < 0 ? -left : 0;
    L best(-INFINITY);
    L position(static_cast<float>(first_i * window.size + first_j));
    L poison(0.0F);  // NaN once a NaN was seen, and otherwise zero.
    for (int i = first_i; i < window.size && top + i < window.in.height; ++i) {
      for (int j = first_j; j < window.size && left + j < window.in.width; ++j) {
        const L value = load<L>(x, window.in.row(at.image, top + i, left + j), col);
        position = if_greater(value, best, L(static_cast<float>(i * window.size + j)), position);
        best = max(best, value);
        poison = poison + min(abs(value), L(0.0F));
      }
    }
    store(y, row, col, best + poison);
    if (winner.buffer.data != nullptr) store(winner, row, col, position);
  }
};

struct MaxPoolGradient : MapKernel {
  PoolWindow window;
  Matrix dy;
  Matrix winner;
  Matrix dx;
  bool accumulate = false;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const Pixel at = window.in.pixel(row);
    const int y = at.y + window.padding;
    const int x = at.x + window.padding;
    L sum(0.0F);
    for (int i = y % window.stride, out_y = y / window.stride; i < window.size && out_y >= 0;
         i += window.stride, --out_y) {
      for (int j = x % window.stride, out_x = x / window.stride; j < window.size && out_x >= 0;
           j += window.stride, --out_x) {
        if (out_y >= window.out.height || out_x >= window.out.width) continue;
        const int64_t source = window.out.row(at.image, out_y, out_x);
        const L distance = abs(load<L>(winner, source, col) - L(static_cast<float>(i * window.size + j)));
        sum = sum + if_greater(distance, L(0.5F), L(0.0F), load<L>(dy, source, col));
      }
    }
    store(dx, row, col, sum, accumulate);
  }
};

struct Upsample : MapKernel {
  Extent in;
  Extent out;
  int factor = 1;
  Matrix x;
  Matrix y;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const Pixel at = out.pixel(row);
    store(y, row, col, load<L>(x, in.row(at.image, at.y / factor, at.x / factor), col));
  }
};

struct UpsampleGradient : MapKernel {
  Extent in;
  Extent out;
  int factor = 1;
  Matrix dy;
  Matrix dx;
  bool accumulate = false;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const Pixel at = in.pixel(row);
    L sum(0.0F);
    for (int i = 0; i < factor; ++i) {
      const int64_t first = out.row(at.image, at.y * factor + i, at.x * factor);
      for (int j = 0; j < factor; ++j) sum = sum + load<L>(dy, first + j, col);
    }
    store(dx, row, col, sum, accumulate);
  }
};

using SpatialKernels = TypeList<MaxPool, MaxPoolGradient, Upsample, UpsampleGradient>;

}  // namespace berth::kernels
