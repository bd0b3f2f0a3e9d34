#pragma once

#include "berth/core/tensor.h"

namespace berth {

// [..., m, k] times [..., k, n], in a's dtype. As in NumPy, the leading axes broadcast, and a vector is one row of `a`
// or one column of `b`. `b` has a's dtype or is float32, as master weights are. Transposed views are not copied.
Tensor matmul(const Tensor& a, const Tensor& b, std::string_view name = {});

// x[..., k] times the transpose of weights[n, k], plus the optional float32 bias[n].
Tensor linear(const Tensor& x, const Tensor& weights, const Tensor& bias = {});

// NumPy's notation, such as "bij,bjk->bik" or "...ii->...i", for floating tensors. Without "->", the result has the
// letters that appear once, in alphabetical order. It multiplies two operands at a time, the pair with the smallest
// result first, and that result too has at most six axes.
Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands);

}  // namespace berth
