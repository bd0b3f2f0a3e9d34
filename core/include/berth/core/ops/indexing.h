// Ops that follow int32, int64 or uint8 indices, in tensors of any dtype. Gradients add up repeats in a fixed order.
//
// An index that is negative or too large is an InvalidArgument. On the CPU the op throws it. On a GPU the next wait for
// the device does, such as item() or synchronize(), and the message names the op and its layer.
#pragma once

#include <optional>

#include "berth/core/ops/elementwise.h"

namespace berth {

// For axis 1, result[i, j, k] = x[i, indices[i, j, k], k]. The indices have x's rank, and on the other axes no more
// than its size.
Tensor gather(const Tensor& x, int axis, const Tensor& indices);

// For axis 1, result[i, j..., k] = x[i, indices[j...], k].
Tensor index_select(const Tensor& x, int axis, const Tensor& indices);

// The rows of weights[count, width], as [indices..., width]. The row `padding_index` gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weights, std::optional<int64_t> padding_index = std::nullopt);

// The next four give a changed copy of `x`. Where an index repeats, the last write stays, on every device. The source
// has x's dtype.
//
// For axis 1, result[i, indices[i, j, k], k] = source[i, j, k]. The indices are as gather()'s, and no larger than a
// source that is a tensor.
Tensor scatter(const Tensor& x, int axis, const Tensor& indices, Operand source);
// The same, with += for =.
Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, Operand source);
// For axis 1, result[i, indices[j], k] += source[i, j, k].
Tensor index_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source);
// result[indices] = values, or with `accumulate` +=. The indices are those of Tensor's [], so they may be negative, and
// uint8 ones are a mask. The values broadcast to the shape of x[indices].
Tensor index_put(const Tensor& x, const std::vector<TensorIndex>& indices, Operand values, bool accumulate = false);

// [indices..., classes], with a one at each index and zeros elsewhere.
Tensor one_hot(const Tensor& indices, int64_t classes, DType dtype = DType::kInt32);

// Int32 [count, rank]: the positions of the elements that are not zero, in row-major order. It waits for the device.
Tensor nonzero(const Tensor& x);

}  // namespace berth
