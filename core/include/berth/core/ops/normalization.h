// Norms that treat each sample alone. Gamma and beta are optional and float32, and statistics are float32 too.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

// Over as many of the last axes as gamma has, or without gamma over the last.
Tensor layer_norm(const Tensor& x, const Tensor& gamma = {}, const Tensor& beta = {}, float epsilon = 1e-5F);

// x / sqrt(mean(x * x) + epsilon) * gamma, over the same axes as layer_norm().
Tensor rms_norm(const Tensor& x, const Tensor& gamma = {}, float epsilon = 1e-6F);

// Over each of `groups` equal runs of the channels of each sample of x[N, ..., C]. Gamma and beta are [C].
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& gamma = {}, const Tensor& beta = {},
                  float epsilon = 1e-5F);

}  // namespace berth
