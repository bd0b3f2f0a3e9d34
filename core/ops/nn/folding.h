// What conv2d() and batch_norm() do inside a FoldedWeights::Scope.
//
// The convolution defers its write. If a batch norm then takes the result, the two run as one convolution with folded
// weights, and the plain result is never written. If anything else takes it, the deferred write runs.
#pragma once

#include "berth/core/ops/batch_norm.h"
#include "kernels/shared/library_kernels.h"

namespace berth {

// Undefined outside a scope, and for weights whose changes could not be noticed. `bias` is optional.
Tensor convolve_later(const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights, const Tensor& bias);

// If `x` is a result of convolve_later() that has not been written, this writes its batch norm by the running
// statistics to `y`, and returns true. The arguments have been checked, and `residual` replaces that of `options`.
bool fold_into_convolution(const Tensor& x, const Tensor& gamma, const Tensor& beta, const ChannelStatistics& running,
                           const BatchNormOptions& options, const Tensor& residual, const Tensor& y);

}  // namespace berth
