// Exact elementwise arithmetic in 64 bits, for operands of any integer dtype.
#pragma once

#include "kernels/shared/elementwise/elementwise.h"

namespace berth::kernels {

// Returns function(pointer), with the buffer's data in its own integer type.
template <class Function>
BERTH_KERNEL auto with_integers(Buffer buffer, const Function& function) {
  if (buffer.dtype == DType::kInt64) return function(static_cast<int64_t*>(buffer.data));
  if (buffer.dtype == DType::kInt32) return function(static_cast<int32_t*>(buffer.data));
  return function(static_cast<uint8_t*>(buffer.data));
}

template <class T>
BERTH_KERNEL T saturated(int64_t value) {
  constexpr int64_t kLow = sizeof(T) == 8 ? INT64_MIN : sizeof(T) == 4 ? INT32_MIN : 0;
  constexpr int64_t kHigh = sizeof(T) == 8 ? INT64_MAX : sizeof(T) == 4 ? INT32_MAX : UINT8_MAX;
  return static_cast<T>(value < kLow ? kLow : value > kHigh ? kHigh : value);
}

struct IntegerOp {
  // kSelect takes a condition and two values. kWrap adds `value` to an index from -value to -1.
  enum Kind : uint8_t { kFill, kCopy, kWrap, kArithmetic, kComparison, kSelect };

  Kind kind = kFill;
  Operator op = Operator::kAdd;  // It wraps around, and does not divide.
  Comparison comparison;
  int64_t value = 0;

  // Leaves the results in in[0]. Each kind has a loop of its own, which the compiler can vectorise.
  template <int kCount>
  BERTH_KERNEL void apply(int64_t (&in)[3][kCount]) const {
    const auto each = [&in](const auto& function) {
      for (int i = 0; i < kCount; ++i) in[0][i] = static_cast<int64_t>(function(in[0][i], in[1][i], i));
    };
    if (kind == kFill) {
      for (int i = 0; i < kCount; ++i) in[0][i] = value;
    } else if (kind == kWrap) {
      for (int i = 0; i < kCount; ++i) in[0][i] += (in[0][i] < 0) & (in[0][i] >= -value) ? value : 0;
    } else if (kind == kSelect) {
      each([&in](int64_t a, int64_t b, int i) { return a != 0 ? b : in[2][i]; });
    } else if (kind == kComparison) {
      const int64_t less = comparison.less;
      const int64_t equal = comparison.equal;
      const int64_t greater = comparison.greater;
      each([=](int64_t a, int64_t b, int) { return a < b ? less : a > b ? greater : equal; });
    } else if (kind == kArithmetic && op == Operator::kMultiply) {
      each([](uint64_t a, uint64_t b, int) { return a * b; });
    } else if (kind == kArithmetic && (op == Operator::kAdd || op == Operator::kSubtract)) {
      const uint64_t flip = op == Operator::kAdd ? 0 : ~uint64_t{0};
      each([flip](uint64_t a, uint64_t b, int) { return a + ((b ^ flip) - flip); });
    } else if (kind == kArithmetic && op == Operator::kMaximum) {
      each([](int64_t a, int64_t b, int) { return a > b ? a : b; });
    } else if (kind == kArithmetic) {
      each([](int64_t a, int64_t b, int) { return a < b ? a : b; });
    }
  }
};

// A result that the dtype of `out` cannot hold saturates.
struct IntegerElementwise : MapKernel {
  static constexpr bool kGathers = true;

  IntegerOp function;
  int input_count = 0;
  RowAxes axes;
  Strided inputs[3];
  Strided out;

  using Starts = RowStarts<3>;

  BERTH_KERNEL Starts locate(int64_t row) const { return {axes, row, inputs, out}; }

  template <class L>
  BERTH_KERNEL void map(const Starts& starts, int64_t col) const {
    constexpr int kCount = kWidth<L>;
    int64_t values[3][kCount];
    if constexpr (kCount == 1) values[0][0] = values[1][0] = values[2][0] = 0;
    BERTH_UNROLL for (int input = 0; input < 3; ++input) {
      if (input >= input_count) break;
      const int64_t step = inputs[input].col_stride;
      with_integers(inputs[input].buffer, [&](const auto* from) {
        from += starts.inputs[input] + col * step;
        if (step == 1) {
          for (int i = 0; i < kCount; ++i) values[input][i] = from[i];
        } else {
          for (int i = 0; i < kCount; ++i) values[input][i] = from[i * step];
        }
      });
    }
    function.apply(values);
    with_integers(out.buffer, [&, step = out.col_stride]<class T>(T* to) {
      to += starts.out + col * step;
      if (step == 1) {
        for (int i = 0; i < kCount; ++i) to[i] = saturated<T>(values[0][i]);
      } else {
        for (int i = 0; i < kCount; ++i) to[i * step] = saturated<T>(values[0][i]);
      }
    });
  }
};

BERTH_KERNEL_FAMILY(IntegerKernels, IntegerElementwise);

}  // namespace berth::kernels
