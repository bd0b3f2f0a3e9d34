// Ops on NHWC images. `into` is optional memory for the result, such as a channel slice of the buffer that concat()
// will return.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

struct MaxPoolOptions {
  int size = 2;     // At most 16.
  int stride = 0;   // Zero means `size`.
  int padding = 0;  // At most half of `size`.
  Tensor into;
};

// The gradient goes to the first maximum of each window.
Tensor max_pool2d(const Tensor& x, const MaxPoolOptions& options = {});

// Repeats each pixel `factor` times along both axes.
Tensor upsample_nearest(const Tensor& x, int factor, const Tensor& into = {});

}  // namespace berth
