#pragma once

#include "berth/core/tensor.h"

namespace berth {

// [m, k] times [k, n], in a's dtype. `b` has that dtype or is float32, as master weights are. A transposed view of
// either operand is not copied.
Tensor matmul(const Tensor& a, const Tensor& b, std::string_view name = {});

}  // namespace berth
