#pragma once

#include "berth/kernels/activations.h"
#include "berth/kernels/type_list.h"

namespace berth::kernels {

enum class Term : uint8_t { kValue, kSquare, kSoftplus };

// out[col] = scale * the sum of term(x[row, col]) over the rows.
struct SumRows : ReduceKernel {
  static constexpr int kSums = 1;
  Matrix x;
  Buffer out;
  float scale = 1;
  Term term = Term::kValue;
  bool accumulate = false;

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    const L value = load<L>(x, row, col);
    result[0] = term == Term::kValue ? value : term == Term::kSquare ? value * value : Softplus::value(value);
  }
  BERTH_KERNEL void finish(int64_t col, const float (&sums)[kSums]) const {
    store(Matrix{out}, 0, col, sums[0] * scale, accumulate);
  }
};

using ReductionKernels = TypeList<SumRows>;

}  // namespace berth::kernels
