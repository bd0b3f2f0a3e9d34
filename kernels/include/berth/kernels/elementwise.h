// Kernels that compute each element from the same position of their inputs, under any strides.
#pragma once

#include "berth/kernels/activations.h"
#include "berth/kernels/type_list.h"

namespace berth::kernels {

inline constexpr int kMaxRank = 6;

// Rows are numbered across up to kMaxRank - 1 axes, innermost first.
struct RowAxes {
  int count = 1;
  int64_t sizes[kMaxRank - 1] = {};
};

// An operand with a stride for each row axis and for the columns. A stride of zero broadcasts.
struct Strided {
  Buffer buffer;
  int64_t row_strides[kMaxRank - 1] = {};
  int64_t col_stride = 1;

  BERTH_KERNEL int64_t index(const RowAxes& axes, int64_t row, int64_t col) const {
    int64_t result = col * col_stride;
    for (int axis = 0; axis + 1 < axes.count; ++axis) {
      result += row % axes.sizes[axis] * row_strides[axis];
      row /= axes.sizes[axis];
    }
    return result + row * row_strides[axes.count - 1];
  }

  template <class L>
  BERTH_KERNEL L read(int64_t at) const {
    if (kWidth<L> == 1 || col_stride == 1) return load<L>(buffer, at);
    if (col_stride == 0) return L(load<float>(buffer, at));
    float lanes[kWidth<L>];
    for (int i = 0; i < kWidth<L>; ++i) lanes[i] = load<float>(buffer, at + i * col_stride);
    return load<L>(lanes, 0);
  }

  template <class L>
  BERTH_KERNEL void write(int64_t at, L value) const {
    if (kWidth<L> == 1 || col_stride == 1) return store(buffer, at, value);
    float lanes[kWidth<L>];
    store(lanes, 0, value);
    for (int i = 0; i < kWidth<L>; ++i) store(buffer, at + i * col_stride, lanes[i]);
  }
};

// out = function(inputs), or out += that with `accumulate`. F has `kInputs` and a call operator over an array of lanes.
template <class F>
struct Elementwise : MapKernel {
  F function;
  RowAxes axes;
  Strided inputs[F::kInputs > 0 ? F::kInputs : 1];
  Strided out;
  bool accumulate = false;

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    L values[F::kInputs + 1] = {};
    for (int i = 0; i < F::kInputs; ++i) values[i] = inputs[i].template read<L>(inputs[i].index(axes, row, col));
    const int64_t at = out.index(axes, row, col);
    L result = function(values);
    if (accumulate) result = result + out.read<L>(at);
    out.write(at, result);
  }
};

struct Fill {
  static constexpr int kInputs = 0;
  float value = 0;
  template <class L>
  BERTH_KERNEL L operator()(const L* /*in*/) const {
    return L(value);
  }
};

// Keeps every bit between float32 operands, so it also moves int32 values that are labelled float32.
struct Copy {
  static constexpr int kInputs = 1;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return in[0];
  }
};

struct Affine {
  static constexpr int kInputs = 1;
  float scale = 1;
  float shift = 0;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return in[0] * L(scale) + L(shift);
  }
};

enum class Operator : uint8_t { kAdd, kSubtract, kMultiply, kDivide };

struct Arithmetic {
  static constexpr int kInputs = 2;
  Operator op = Operator::kAdd;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    if (op == Operator::kAdd) return in[0] + in[1];
    if (op == Operator::kSubtract) return in[0] - in[1];
    return op == Operator::kMultiply ? in[0] * in[1] : in[0] / in[1];
  }
};

// Takes a quotient's gradient, its dividend and its divisor.
struct DivisorGradient {
  static constexpr int kInputs = 3;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return -(in[0] / in[2]) * (in[1] / in[2]);
  }
};

template <class F>
struct Value {
  static constexpr int kInputs = 1;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return F::value(in[0]);
  }
};

// Takes the output's gradient, then the function's argument.
template <class F>
struct Gradient {
  static constexpr int kInputs = 2;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return in[0] * F::derivative(in[1]);
  }
};

template <class... F>
using UnaryKernels = TypeList<Elementwise<Value<F>>..., Elementwise<Gradient<F>>...>;

using ElementwiseKernels = decltype(TypeList<Elementwise<Fill>, Elementwise<Copy>, Elementwise<Affine>,
                                             Elementwise<Arithmetic>, Elementwise<DivisorGradient>>() +
                                    UnaryKernels<Relu, Relu6, Sigmoid, Silu, Softplus>());

}  // namespace berth::kernels
