// Elementwise ops on floating tensors. Two operands have one dtype, and broadcast as in NumPy.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);

// x * scale + shift in the floating `dtype`, from any dtype: affine(pixels, 1 / 255.0F, 0, DType::kBFloat16).
Tensor affine(const Tensor& x, float scale, float shift, DType dtype);
inline Tensor operator*(const Tensor& x, float scale) { return affine(x, scale, 0, x.dtype()); }
inline Tensor operator+(const Tensor& x, float shift) { return affine(x, 1, shift, x.dtype()); }

Tensor relu(const Tensor& x);
Tensor relu6(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor softplus(const Tensor& x);

}  // namespace berth
