// Ops that rearrange, convert and move elements. A negative axis counts from the end.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

// Views, which stay on their input's device and copy nothing.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end);
Tensor permute(const Tensor& x, const Shape& axes);
// A view if `x` is contiguous, and a copy otherwise. One size may be -1.
Tensor reshape(const Tensor& x, Shape shape);

// Copies nothing if the parts already lie side by side in one buffer, which the `into` option of other ops arranges.
Tensor concat(const std::vector<Tensor>& parts, int axis);

// These return `x` itself if there is nothing to do.
Tensor contiguous(const Tensor& x);
Tensor cast(const Tensor& x, DType dtype);
Tensor to(const Tensor& x, const Device& device);

}  // namespace berth
