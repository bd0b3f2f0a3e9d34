// The elementwise ops of one operand.
#include "berth/core/ops/elementwise.h"

#include <bit>

#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/epilogue.h"
#include "core/ops/nn/fusion_hooks.h"
#include "core/tensor/deferred_write.h"
#include "kernels/shared/elementwise/math.h"

namespace berth {
namespace {

// The same function as batch norm knows it, if it does.
template <class F>
constexpr Activation kActivationOf = Activation::kNone;
template <>
constexpr Activation kActivationOf<kernels::Relu> = Activation::kRelu;
template <>
constexpr Activation kActivationOf<kernels::Relu6> = Activation::kRelu6;
template <>
constexpr Activation kActivationOf<kernels::Silu> = Activation::kSilu;

// And as a product does.
template <class F>
constexpr kernels::Epilogue kEpilogueOf = kernels::Epilogue::kNone;
template <>
constexpr kernels::Epilogue kEpilogueOf<kernels::Relu> = kernels::Epilogue::kRelu;
template <>
constexpr kernels::Epilogue kEpilogueOf<kernels::TanhGelu> = kernels::Epilogue::kTanhGelu;

template <class ValueGroup, class GradientGroup>
Tensor unary(OpName name, const Tensor& input, ValueGroup value, GradientGroup gradient, Activation activation,
             kernels::Epilogue epilogue = kernels::Epilogue::kNone) {
  const Op op(name, input);
  const Tensor x = op.floating_input(input, "x");
  Tensor y = op.output(x.shape(), x.dtype());
  if (activation != Activation::kNone && activate_in_batch_norm(op, x, activation, y)) return y;
  const ReadingScope reading;
  const Activated fused = epilogue != kernels::Epilogue::kNone ? activate_in_product(y, x, epilogue) : Activated();
  if (!fused.is_written) compute(y, value, x);
  if (!Op::records({x})) return y;

  // ReLU has the same derivative at its result as at its argument.
  const Saved saved(fused.origin ? y : x);
  op.record(y, {x}, [saved, gradient, origin = fused.origin](const Tensor& dy, Gradients& inputs) {
    write_over(dy, inputs, 0, [&](const Target& dx) { compute(dx, gradient, dy, saved.get()); });
  });
  if (fused.origin) return y;
  // After a convolution, a product or a norm, the next op need not keep the result as well.
  if (const RecomputePtr source = recipe_of(x); source || (x.rank() > 0 && !saved.sources().empty())) {
    const auto write = [saved, value](const Tensor& out, int64_t first_channel) {
      compute(out, value, narrow(saved.get(), -1, first_channel, cols(out)));
    };
    set_recipe(y, {write, source ? source->depth + 1 : 1, saved.sources()});
  }
  return y;
}

template <class F>
Tensor unary(OpName name, const Tensor& x, F function) {
  if (is_tracing_ops()) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a functor is either empty or all floats.
    std::array<float, sizeof(F) / sizeof(float)> parameters{};
    if constexpr (!std::is_empty_v<F>) parameters = std::bit_cast<decltype(parameters)>(function);
    BERTH_TRACE_OP(name.function, unary(name, x, function), x, parameters);
  }
  return unary(name, x, kernels::Unary(kernels::Value<F>{function}),
               kernels::UnaryGradient(kernels::Gradient<F>{function}), kActivationOf<F>, kEpilogueOf<F>);
}

// For a function of math.h.
template <class F>
Tensor math(OpName name, const Tensor& x, F function) {
  BERTH_TRACE_OP(name.function, math(name, x, function), x);
  return unary(name, x, kernels::UnaryMath(kernels::Value<F>{function}),
               kernels::BinaryMath(kernels::Gradient<F>{function}), Activation::kNone);
}

using kernels::Rounding;

}  // namespace

Tensor affine(const Tensor& x, float scale, float shift, DType dtype) {
  BERTH_TRACE_OP("affine", affine(x, scale, shift, dtype), x, scale, shift);
  const Op op({"affine", "Affine"}, x);
  const Tensor input = op.input(x, "x");
  op.require(is_floating(dtype), "the result would be {}, expected a floating dtype", dtype);
  Tensor y = op.output(x.shape(), dtype);
  if (!scale_bytes_later(input, scale, shift, y)) compute(y, kernels::Affine{scale, shift}, input);
  if (Op::records({input})) {
    op.record(y, {input},
              [scale](const Tensor& dy, Gradients& inputs) { compute(inputs.target(0), kernels::Affine{scale}, dy); });
  }
  return y;
}

Tensor abs(const Tensor& x) { return unary({"abs", "Abs"}, x, kernels::Abs()); }
Tensor exp(const Tensor& x) { return unary({"exp", "Exp"}, x, kernels::Exp()); }
Tensor log(const Tensor& x) { return unary({"log", "Log"}, x, kernels::Log()); }
Tensor sqrt(const Tensor& x) { return unary({"sqrt", "Sqrt"}, x, kernels::Power{0.5F}); }
Tensor rsqrt(const Tensor& x) { return unary({"rsqrt", "Rsqrt"}, x, kernels::Power{-0.5F}); }
Tensor log1p(const Tensor& x) { return math({"log1p", "Log1p"}, x, kernels::Log1p()); }
Tensor expm1(const Tensor& x) { return math({"expm1", "Expm1"}, x, kernels::Expm1()); }
Tensor pow(const Tensor& x, float exponent) { return unary({"pow", "Pow"}, x, kernels::Power{exponent}); }
Tensor clamp(const Tensor& x, float low, float high) {
  if (!(low <= high)) {
    throw InvalidArgument(fmt::format("clamp: the range is [{}, {}], expected the lower bound first", low, high));
  }
  return unary({"clamp", "ClipByValue"}, x, kernels::Clamp{low, high});
}
Tensor sin(const Tensor& x) { return math({"sin", "Sin"}, x, kernels::Sine()); }
Tensor cos(const Tensor& x) { return math({"cos", "Cos"}, x, kernels::Sine{.cosine = true}); }
Tensor atan(const Tensor& x) { return math({"atan", "Atan"}, x, kernels::Atan()); }
Tensor erf(const Tensor& x) { return math({"erf", "Erf"}, x, kernels::Erf()); }

Tensor floor(const Tensor& x) { return math({"floor", "Floor"}, x, Rounding{Rounding::kFloor}); }
Tensor ceil(const Tensor& x) { return math({"ceil", "Ceil"}, x, Rounding{Rounding::kCeil}); }
Tensor round(const Tensor& x) { return math({"round", "Round"}, x, Rounding{Rounding::kRound}); }
Tensor trunc(const Tensor& x) { return math({"trunc", "Trunc"}, x, Rounding{Rounding::kTrunc}); }
Tensor sign(const Tensor& x) { return math({"sign", "Sign"}, x, Rounding{Rounding::kSign}); }

Tensor relu(const Tensor& x) { return unary({"relu", "Relu"}, x, kernels::Relu()); }
Tensor relu6(const Tensor& x) { return unary({"relu6", "Relu6"}, x, kernels::Relu6()); }
Tensor leaky_relu(const Tensor& x, float slope) {
  return unary({"leaky_relu", "LeakyRelu"}, x, kernels::LeakyRelu{slope});
}
Tensor elu(const Tensor& x, float alpha) { return unary({"elu", "Elu"}, x, kernels::Elu{alpha}); }
Tensor gelu(const Tensor& x) { return unary({"gelu", "Gelu"}, x, kernels::Gelu()); }
Tensor gelu_tanh(const Tensor& x) { return unary({"gelu_tanh", "Gelu"}, x, kernels::TanhGelu()); }
Tensor sigmoid(const Tensor& x) { return unary({"sigmoid", "Sigmoid"}, x, kernels::Sigmoid()); }
Tensor silu(const Tensor& x) { return unary({"silu", "Silu"}, x, kernels::Silu()); }
Tensor softplus(const Tensor& x) { return unary({"softplus", "Softplus"}, x, kernels::Softplus()); }
Tensor tanh(const Tensor& x) { return unary({"tanh", "Tanh"}, x, kernels::Tanh()); }
Tensor hardsigmoid(const Tensor& x) { return unary({"hardsigmoid", "HardSigmoid"}, x, kernels::HardSigmoid()); }
Tensor hardswish(const Tensor& x) { return unary({"hardswish", "HardSwish"}, x, kernels::HardSwish()); }

}  // namespace berth
