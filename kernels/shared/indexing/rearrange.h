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
    if (on_left > 0 && on_left < kWidth<L>) {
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

BERTH_KERNEL_FAMILY(RearrangeKernels, Triangle, Mirror);

}  // namespace berth::kernels
