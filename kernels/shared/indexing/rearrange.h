// Kernels that move the elements of a matrix's rows. They keep every bit between float32 operands.
#pragma once

#include "kernels/shared/kernel.h"

namespace berth::kernels {

// Keeps one side of a diagonal in each `height` rows, and zeroes the other.
struct Triangle : MapKernel {
  Matrix x;
  Matrix y;
  int64_t height = 0;
  int64_t diagonal = 0;
  bool upper = false;
  bool accumulate = false;

  struct Row {
    int64_t index;
    int64_t border;  // The first column of the right side.
  };

  BERTH_KERNEL bool repeatable() const { return !accumulate; }
  BERTH_KERNEL Row locate(int64_t row) const { return {row, row % height + diagonal + (upper ? 0 : 1)}; }

  template <class L>
  BERTH_KERNEL void map(const Row& row, int64_t col) const {
    const int64_t on_left = row.border - col;
    L value(0.0F);
    if (upper ? on_left < kWidth<L> : on_left > 0) value = load<L>(x, row.index, col);
    if (on_left > 0 && on_left < kWidth<L>) {  // NOLINT(misc-redundant-expression): only for a single lane.
      const L zero(0.0F);
      value = if_greater(L(static_cast<float>(on_left)), count_from<L>(0), upper ? zero : value, upper ? value : zero);
    }
    store(y, row.index, col, value, accumulate);
  }
};

// Reverses each row.
struct Mirror : MapKernel {
  Matrix x;
  Matrix y;
  bool accumulate = false;

  BERTH_KERNEL bool repeatable() const { return !accumulate; }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    float lanes[kWidth<L>];
    store(lanes, 0, load<L>(x, row, cols - col - kWidth<L>));
    store(y, row, col, generate<L>([&lanes](int i) { return lanes[kWidth<L> - 1 - i]; }), accumulate);
  }
};

// pixel_shuffle by two, or its inverse, between packed images. Its rows are the pixels of the `deep` image, and its
// columns the channels of the `wide` one.
struct ShuffleByTwo : MapKernel {
  Buffer deep;
  Buffer wide;
  int64_t width = 0;  // Of `deep`.
  bool inverse = false;

  struct Starts {
    int64_t deep;
    int64_t wide;  // Of the first of four pixels.
  };

  BERTH_KERNEL bool repeatable() const { return true; }
  BERTH_KERNEL Starts locate(int64_t row) const { return {4 * row * cols, (4 * row - 2 * (row % width)) * cols}; }

  template <class L>
  BERTH_KERNEL void map(const Starts& starts, int64_t col) const {
    constexpr int kCount = kWidth<L>;
    using V = std::conditional_t<kCount == 1, float, L>;
    const auto in_wide = [&](int part) { return starts.wide + (part / 2 * 2 * width + part % 2) * cols + col; };
    const auto in_deep = [&](int part) { return starts.deep + 4 * col + part * kCount; };
    float values[4 * kCount];
    if (inverse) {
      BERTH_UNROLL for (int part = 0; part < 4; ++part) store(values, part * kCount, load<V>(wide, in_wide(part)));
      float woven[4 * kCount];
      for (int i = 0; i < kCount; ++i) {
        BERTH_UNROLL for (int part = 0; part < 4; ++part) woven[4 * i + part] = values[part * kCount + i];
      }
      BERTH_UNROLL for (int part = 0; part < 4; ++part) {
        store(deep, in_deep(part), generate<V>([&](int i) { return woven[part * kCount + i]; }));
      }
      return;
    }
    BERTH_UNROLL for (int part = 0; part < 4; ++part) store(values, part * kCount, load<V>(deep, in_deep(part)));
    float parts[4][kCount];
    for (int i = 0; i < kCount; ++i) {
      BERTH_UNROLL for (int part = 0; part < 4; ++part) parts[part][i] = values[4 * i + part];
    }
    BERTH_UNROLL for (int part = 0; part < 4; ++part)
        store(wide, in_wide(part), generate<V>([&](int i) { return parts[part][i]; }));
  }
};

BERTH_KERNEL_FAMILY(RearrangeKernels, Triangle, Mirror, ShuffleByTwo);

}  // namespace berth::kernels
