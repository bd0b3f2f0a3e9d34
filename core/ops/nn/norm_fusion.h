// How a layer norm shares its kernel with the ops around it in mixed precision, where a transformer's residual stream
// is float32 and its branches are in 16 bits.
//
// The sum of the two is deferred, and a norm of it then writes it on the way. The norm writes its own result in 16
// bits, for the product that usually comes next, and defers the float32 one. That product's gradient reaches it
// unconverted.
#pragma once

#include "core/ops/building_blocks.h"
#include "core/tensor/deferred_write.h"

namespace berth {

struct PendingSum : DeferredWrite::Offer {
  Tensor a;
  Tensor b;
};

struct PendingNorm : DeferredWrite::Offer {
  Tensor rounded;  // The same values.
};

// Leaves y = a + b to be written later, if it is such a sum. Otherwise it does nothing and returns false.
bool defer_residual_sum(const Tensor& y, const Tensor& a, const Tensor& b);

// As cast(x, dtype), if a norm has written that already. Otherwise an undefined tensor. The result is shared, and must
// not reach the user.
Tensor rounded_by_norm(const Tensor& x, DType dtype);

}  // namespace berth
