// Where elementwise ops leave their work to a batch norm or a convolution, on a device with fused kernels. So separate
// layers fuse as one does. Each function returns false, and does nothing, if it does not apply. See fusion.h.
#pragma once

#include "berth/kernels/options.h"
#include "core/op.h"

namespace berth {

// If `x` is a batch norm's result, these make `y` the result of that batch norm with the activation or the other
// operand, and record it. The sum's operands and `y` may have any shapes and dtypes.
bool activate_in_batch_norm(const Op& op, const Tensor& x, Activation activation, const Tensor& y);
bool add_in_batch_norm(const Op& op, const Tensor& a, const Tensor& b, const Tensor& y);

// If `x` is an RGB image's bytes, this defers writing x * scale + shift to `y`.
bool scale_bytes_later(const Tensor& x, float scale, float shift, const Tensor& y);

}  // namespace berth
