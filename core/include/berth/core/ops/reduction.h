// Ops that fold, accumulate or sort along axes. A negative axis counts from the end. With `keep_axes`, the folded axes
// stay, with a size of one.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

// One axis, or a list of different ones.
struct Axes {
  Axes(int axis) : list{axis} {}                             // NOLINT(google-explicit-constructor)
  Axes(std::initializer_list<int64_t> axes) : list(axes) {}  // NOLINT(google-explicit-constructor)
  Axes(const Shape& axes) : list(axes) {}                    // NOLINT(google-explicit-constructor)
  Shape list;
};

// A sum of integers is exact. That of int64 is int64, which wraps around. Any other is int32, and an InvalidArgument at
// the next wait for the device if it does not fit. All else here adds in float32.
//
// Over all elements, to a scalar, which is float32 also for 16-bit tensors. The mean of nothing is NaN.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);
// The result has x's dtype if that is floating. A mean of integers is float32.
Tensor sum(const Tensor& x, const Axes& axes, bool keep_axes = false);
Tensor mean(const Tensor& x, const Axes& axes, bool keep_axes = false);
// Of a floating tensor: the squared distances from the mean, divided by their number minus `correction`.
Tensor var(const Tensor& x, const Axes& axes, bool keep_axes = false, int correction = 1);
// log(sum(exp(x))) of a floating tensor, without overflow.
Tensor logsumexp(const Tensor& x, const Axes& axes, bool keep_axes = false);

// Products, and running sums and products. Of integers they are int64, which wraps around. Otherwise they have x's
// dtype, but for the product of all elements, which is float32.
Tensor prod(const Tensor& x);
Tensor prod(const Tensor& x, int axis, bool keep_axis = false);
Tensor cumsum(const Tensor& x, int axis);
Tensor cumprod(const Tensor& x, int axis);

// Whether any, or every, element is not zero, as a mask.
Tensor any(const Tensor& x);
Tensor all(const Tensor& x);
Tensor any(const Tensor& x, const Axes& axes, bool keep_axes = false);
Tensor all(const Tensor& x, const Axes& axes, bool keep_axes = false);

// As PyTorch's amax and amin: NaN wins, ties share the gradient, and an empty axis is an error.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
Tensor max(const Tensor& x, const Axes& axes, bool keep_axes = false);
Tensor min(const Tensor& x, const Axes& axes, bool keep_axes = false);

// The int32 position of the first NaN, or else of the first extreme, along an axis of 1 to 2^24 elements.
Tensor argmax(const Tensor& x, int axis, bool keep_axis = false);
Tensor argmin(const Tensor& x, int axis, bool keep_axis = false);

struct Sorted {
  Tensor values;
  Tensor indices;  // Int32: where each value was along the axis.
};

// These take any dtype, and an axis of under 2^31 elements. NaN is the largest value, and equal values keep their
// order.
Sorted sort(const Tensor& x, int axis = -1, bool descending = false);
Tensor argsort(const Tensor& x, int axis = -1, bool descending = false);
// The `k` largest or smallest, with the most extreme first.
Sorted topk(const Tensor& x, int64_t k, int axis = -1, bool largest = true);

}  // namespace berth
