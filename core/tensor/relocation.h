#pragma once

#include "core/op.h"

namespace berth {

// Copies `x` to the contiguous `memory`, and points `x` and all views of it there. Throws InvalidArgument, and moves
// nothing, if a tensor or other code that shares the old memory could not follow.
void move_with_views(const Op& op, const Tensor& x, const Tensor& memory);
// The same for the gradient of a leaf, which starts as zeros if there is none yet.
void move_gradient(const Op& op, const Tensor& leaf, const Tensor& memory);

}  // namespace berth
