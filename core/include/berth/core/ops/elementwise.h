// Elementwise ops. Operands broadcast as in NumPy.
#pragma once

#include <type_traits>

#include "berth/core/tensor.h"

namespace berth {

// A tensor or a number, as the argument of one call. It does not own the tensor.
struct Operand {
  Operand(const Tensor& value) : tensor(&value) {}  // NOLINT(google-explicit-constructor)
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Operand(Number value)  // NOLINT(google-explicit-constructor)
      : number(static_cast<double>(value)), is_integer(std::is_integral_v<Number>) {
    if constexpr (std::is_integral_v<Number>) integer = static_cast<int64_t>(value);
  }

  const Tensor* tensor = nullptr;
  double number = 0;
  bool is_integer = false;
  int64_t integer = 0;  // The exact number, if it is one.
};

// The result has the dtype of the floating operand. A number yields to a tensor, and a float32 scalar to a tensor with
// axes, while it widens a 16-bit scalar. Any other two floating dtypes are an error, but in a MixedPrecisionScope give
// float32. Integers give int64 if one is that, and otherwise int32. Those wrap around, and a quotient is float32.
Tensor operator+(Operand a, Operand b);
Tensor operator-(Operand a, Operand b);
Tensor operator*(Operand a, Operand b);
Tensor operator/(Operand a, Operand b);
Tensor operator-(const Tensor& x);
// These change `x`, and every handle of it. `b` broadcasts to x's shape, and a floating result needs a floating `x`.
// Autograd follows the change in `x`, and a backward() through another view of its memory throws. A leaf that
// requires a gradient can be changed only in a NoGradScope.
const Tensor& operator+=(const Tensor& x, Operand b);
const Tensor& operator-=(const Tensor& x, Operand b);
const Tensor& operator*=(const Tensor& x, Operand b);
const Tensor& operator/=(const Tensor& x, Operand b);
// For a temporary, as in `x[indices] += 1`.
void operator+=(Tensor&& x, Operand b);
void operator-=(Tensor&& x, Operand b);
void operator*=(Tensor&& x, Operand b);
void operator/=(Tensor&& x, Operand b);
// NaN wins, and a tie shares the gradient.
Tensor maximum(Operand a, Operand b);
Tensor minimum(Operand a, Operand b);

// These take any dtypes, in which whatever is not zero is true. They give uint8 masks, with 1 for true, but a logical
// op of bool tensors gives bool.
Tensor operator==(Operand a, Operand b);
Tensor operator!=(Operand a, Operand b);
Tensor operator<(Operand a, Operand b);
Tensor operator<=(Operand a, Operand b);
Tensor operator>(Operand a, Operand b);
Tensor operator>=(Operand a, Operand b);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);
// `a` where the uint8 or bool `mask` is true, and `b` elsewhere. The dtype follows the rule for arithmetic.
Tensor where(const Tensor& mask, Operand a, Operand b);
// `x`, with `value` where the mask is true. The mask and the value broadcast to x's shape, and the dtype stays.
Tensor masked_fill(const Tensor& x, const Tensor& mask, Operand value);

// x * scale + shift in the floating `dtype`, from any dtype: affine(pixels, 1 / 255.0F, 0, DType::kBFloat16).
Tensor affine(const Tensor& x, float scale, float shift, DType dtype);

// The rest take floating tensors.
Tensor abs(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor pow(const Tensor& x, float exponent);
Tensor clamp(const Tensor& x, float low, float high);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor atan(const Tensor& x);
// The angle of the point (x, y), from -pi to pi. The dtype follows the rule for arithmetic.
Tensor atan2(const Tensor& y, const Tensor& x);
Tensor erf(const Tensor& x);

// The gradient of these is zero.
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor round(const Tensor& x);  // A half goes to the even neighbour.
Tensor trunc(const Tensor& x);
Tensor sign(const Tensor& x);  // Of NaN it is zero.

Tensor relu(const Tensor& x);
Tensor relu6(const Tensor& x);
Tensor leaky_relu(const Tensor& x, float slope = 0.01F);
Tensor elu(const Tensor& x, float alpha = 1);
Tensor gelu(const Tensor& x);
Tensor gelu_tanh(const Tensor& x);  // PyTorch's gelu(approximate="tanh").
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor hardsigmoid(const Tensor& x);
Tensor hardswish(const Tensor& x);

}  // namespace berth
