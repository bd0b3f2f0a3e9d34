// Reading, writing and sorting by index, for several ops and their gradients. Nothing here is recorded.
//
// Indices are packed int32, with the rank of the tensor that they index. Before the axis they have either that tensor's
// sizes or all ones, and likewise after it. They have been checked, and one that is out of range touches no memory.
#pragma once

#include "core/ops/building_blocks.h"

namespace berth {

// Packed indices of any shape, as those of whole slices along one of `rank` axes.
inline Tensor along_axis(const Tensor& indices, int rank, int axis) {
  Shape shape;
  for (int i = 0; i < rank; ++i) shape.push_back(i == axis ? indices.numel() : 1);
  return reshaped(indices, shape);
}

// Requires x's rank, and on all but `axis` no more than its size.
void require_indices_fit(const Op& op, const Tensor& indices, const Tensor& x, int axis);

// `y` has x's shape, but for the indices' size on the axis.
void take(const Tensor& y, const Tensor& x, int axis, const Tensor& indices);

struct ScatterOptions {
  bool add = false;       // Otherwise it writes, and the last of equal indices stays.
  bool distinct = false;  // No index repeats along the axis, which spares a GPU its sort.
  int64_t skipped = -1;
  // As in kernels::ScatterOperands.
  Tensor weights;
  int shift = 0;
};

// The reverse of take(). `source` has the elements of take()'s `y`, in any shape. It has the target's dtype, but for
// adding to a floating one. The cost follows the source if the target is packed, and for adding, float32 or int64.
void scatter_into(const Tensor& target, int axis, const Tensor& indices, const Tensor& source,
                  const ScatterOptions& options);

BackwardFunction take_gradient(int axis, const Tensor& indices, ScatterOptions options);

// Int32 [..., count]: the positions of the first `count` elements of each row of `x`, in stably sorted order.
Tensor sorted_positions(const Tensor& x, int64_t count, bool descending);

}  // namespace berth
