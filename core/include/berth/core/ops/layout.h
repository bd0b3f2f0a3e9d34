// Ops that rearrange, convert and move elements. A negative axis counts from the end.
#pragma once

#include "berth/core/ops/reduction.h"

namespace berth {

// Views, which stay on their input's device and copy nothing.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step = 1);
Tensor permute(const Tensor& x, const Shape& axes);
Tensor transpose(const Tensor& x, int first, int second);
// Add and remove an axis of size one.
Tensor unsqueeze(const Tensor& x, int axis);
Tensor squeeze(const Tensor& x, int axis);
// One position along an axis, without that axis. A negative index counts from the end.
Tensor select(const Tensor& x, int axis, int64_t index);
// Slices of `size`, of which the last may be shorter.
std::vector<Tensor> split(const Tensor& x, int axis, int64_t size);
// Its elements share memory, so it is for reading.
Tensor broadcast_to(const Tensor& x, const Shape& shape);

// A view if `x` is contiguous, and a copy otherwise. One size may be -1.
Tensor reshape(const Tensor& x, Shape shape);
// Joins the axes from `first` on, as reshape() does.
Tensor flatten(const Tensor& x, int first = 0);

// Copies, unless the `into` option of other ops has put the parts side by side in one buffer.
Tensor concat(const std::vector<Tensor>& parts, int axis);
// Joins tensors of one shape along a new axis.
Tensor stack(const std::vector<Tensor>& parts, int axis = 0);
// Adds that many copies of `value` at each end of an axis.
Tensor pad(const Tensor& x, int axis, int64_t before, int64_t after, float value = 0);
// Padding [1 2 3] by two before it gives [3 2 1 2 3], [1 1 1 2 3] or [2 3 1 2 3]. Reflecting adds less than the axis's
// size at each end, and wrapping around at most that size. Each of the axes gets the same, so {1, 2} pads an image.
enum class PadMode : uint8_t { kReflect, kReplicate, kCircular };
Tensor pad(const Tensor& x, const Axes& axes, int64_t before, int64_t after, PadMode mode);

// Reverses the order along each of the axes.
Tensor flip(const Tensor& x, const Axes& axes);
// Moves each element `shift` places on, and those that leave one end come in at the other.
Tensor roll(const Tensor& x, int64_t shift, int axis);
// Of each matrix in the last two axes, these keep the part on and below, or on and above, a diagonal, and zero the
// rest. A positive `diagonal` lies above the main one.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

// These return `x` itself if there is nothing to do.
Tensor contiguous(const Tensor& x);
// To an integer dtype, values are truncated and saturate. To bool, all but zero are true.
Tensor cast(const Tensor& x, DType dtype);
Tensor to(const Tensor& x, const Device& device);

}  // namespace berth
