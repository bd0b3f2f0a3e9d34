#pragma once

#include "berth/core/tensor.h"

namespace berth {

// Over all elements of a floating tensor. The result is a float32 scalar; the mean of nothing is NaN.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);

}  // namespace berth
