// Kernels that follow int32 indices. None touches memory for an index that is out of range.
#pragma once

#include "kernels/shared/elementwise/elementwise.h"
#include "kernels/shared/fault.h"

namespace berth::kernels {

BERTH_KERNEL bool is_below(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// Reports any of the `count` indices that is neither below `size` nor `ignored`. The CPU's back end runs in step with
// the host, and so throws InvalidArgument from launch() instead.
struct CheckIndices : IndexedKernel {
  const int32_t* indices = nullptr;
  int64_t size = 0;
  int64_t ignored = INT64_MIN;
  FaultReporter faults;

  template <class L>
  BERTH_KERNEL void run(int64_t at) const {
    const int32_t index = indices[at];
    if (!is_below(index, size) && index != ignored) faults.report(index);
  }
};

// Reports any of the `count` packed values that is below `low` or above `high`. NaN passes.
struct CheckRange : IndexedKernel {
  Buffer x;
  const int32_t* used = nullptr;  // If given, only that many of the values count.
  float low = 0;
  float high = 0;
  FaultReporter faults;

  template <class L>
  BERTH_KERNEL void run(int64_t at) const {
    if (used != nullptr && at >= *used) return;
    const float value = load<float>(x, at);
    if (value < low || value > high)
      faults.report(x.dtype == DType::kInt32 ? static_cast<const int32_t*>(x.data)[at] : 0);
  }
};

// Each element of `out` is that of x moved on by its index times `index_stride`, or NaN. Keeps every bit between
// float32 operands.
struct Gather : MapKernel {
  RowAxes axes;
  Strided inputs[2];  // x and the indices.
  Strided out;
  int64_t size = 0;
  int64_t index_stride = 0;

  using Starts = RowStarts<2>;

  BERTH_KERNEL bool repeatable() const { return true; }
  BERTH_KERNEL Starts locate(int64_t row) const { return {axes, row, inputs, out}; }

  template <class L>
  BERTH_KERNEL L follow(const Starts& starts, int64_t col) const {
    const int32_t index =
        static_cast<const int32_t*>(inputs[1].buffer.data)[starts.inputs[1] + col * inputs[1].col_stride];
    return is_below(index, size) ? inputs[0].read<L>(starts.inputs[0] + index * index_stride, col) : L(NAN);
  }

  template <int kCount, class Read>
  BERTH_KERNEL void follow_each(float* to, const int32_t* indices, const Read& read) const {
    BERTH_UNROLL for (int i = 0; i < kCount; ++i) to[i] =
        __builtin_expect(is_below(indices[i], size), 1) ? read(i, indices[i]) : NAN;
  }

  template <class L>
  BERTH_KERNEL void map(const Starts& starts, int64_t col) const {
    // A CPU's wide lanes would only stall on values that were just stored one by one.
    if constexpr (kWidth < L >> 8) {
      const bool is_float32 = inputs[0].buffer.dtype == DType::kFloat32 && out.buffer.dtype == DType::kFloat32;
      if (is_float32 && inputs[1].col_stride == 1 && out.col_stride == 1) {
        const int32_t* const indices = static_cast<const int32_t*>(inputs[1].buffer.data) + starts.inputs[1] + col;
        const int64_t step = inputs[0].col_stride;
        const float* const from = static_cast<const float*>(inputs[0].buffer.data) + starts.inputs[0] + col * step;
        float* const to = static_cast<float*>(out.buffer.data) + starts.out + col;
        if (step == 0 && index_stride == 1)
          return follow_each<kWidth<L>>(to, indices, [from](int, int64_t at) { return from[at]; });
        return follow_each<kWidth<L>>(to, indices,
                                      [&](int i, int64_t at) { return from[i * step + at * index_stride]; });
      }
    }
    const auto one = [&](int i) { return follow<float>(starts, col + i); };
    out.write(starts.out, col, inputs[1].col_stride == 0 ? follow<L>(starts, col) : generate<L>(one));
  }
};

BERTH_KERNEL_FAMILY(IndexingKernels, CheckIndices, CheckRange, Gather);

}  // namespace berth::kernels
