#include "berth/core/ops/elementwise.h"

#include "op.h"

namespace berth {
namespace {

using kernels::Arithmetic;
using kernels::Operator;

template <class F>
Tensor unary(OpName name, const Tensor& input) {
  const Op op(name, input);
  const Tensor x = op.floating_input(input, "x");
  Tensor y = op.output(x.shape(), x.dtype());
  compute(y, kernels::Value<F>{}, x);
  if (!Op::records({x})) return y;

  const Saved saved(x);
  op.record(y, {x}, [saved](const Tensor& dy, Gradients& inputs) {
    compute(inputs.target(0), kernels::Gradient<F>{}, dy, saved.get());
  });
  // After a convolution, a product or a norm, the next op need not keep the result as well.
  if (const RecipePtr source = recipe_of(x); source || (x.rank() > 0 && !saved.sources().empty())) {
    const auto write = [saved](const Tensor& out, int64_t first_channel) {
      compute(out, kernels::Value<F>{}, narrow(saved.get(), -1, first_channel, cols(out)));
    };
    set_recipe(y, {write, source ? source->depth + 1 : 1, saved.sources()});
  }
  return y;
}

// Gives an input the gradient function(operands), which has dy's shape, summed over the axes it was broadcast along.
template <class F, class... Operands>
void give_broadcast(Gradients& inputs, size_t input, const Tensor& dy, F function, const Operands&... operands) {
  const Target target = inputs.packed_target(input);
  if (target.tensor.shape() == dy.shape()) return compute(target, function, operands...);
  const Tensor whole = allocate(dy.device(), dy.shape(), DType::kFloat32);
  compute(whole, function, operands...);
  sum_to(target, whole);
}

BackwardFunction arithmetic_gradient(Operator kind, const Tensor& a, const Tensor& b) {
  if (kind == Operator::kMultiply) {
    return [a = Saved(a), b = Saved(b)](const Tensor& dy, Gradients& inputs) {
      if (inputs.needed(0)) give_broadcast(inputs, 0, dy, Arithmetic{Operator::kMultiply}, dy, b.get());
      if (inputs.needed(1)) give_broadcast(inputs, 1, dy, Arithmetic{Operator::kMultiply}, dy, a.get());
    };
  }
  if (kind == Operator::kDivide) {
    return [a = Saved(a), b = Saved(b)](const Tensor& dy, Gradients& inputs) {
      const Tensor divisor = b.get();
      if (inputs.needed(0)) give_broadcast(inputs, 0, dy, Arithmetic{Operator::kDivide}, dy, divisor);
      if (inputs.needed(1)) give_broadcast(inputs, 1, dy, kernels::DivisorGradient{}, dy, a.get(), divisor);
    };
  }
  return [sign = kind == Operator::kAdd ? 1.0F : -1.0F, a_shape = a.shape()](const Tensor& dy, Gradients& inputs) {
    if (inputs.needed(1)) give_broadcast(inputs, 1, dy, kernels::Affine{sign}, dy);
    if (a_shape == dy.shape()) {
      inputs.give(0, dy);
    } else if (inputs.needed(0)) {
      sum_to(inputs.packed_target(0), dy);
    }
  };
}

Tensor arithmetic(OpName name, Operator kind, const Tensor& left, const Tensor& right) {
  const Op op(name, left);
  const Tensor a = op.floating_input(left, "a");
  const Tensor b = op.floating_input(right, "b");
  op.require(a.dtype() == b.dtype(), "got {} and {}, expected one dtype", a, b);
  Shape shape = (a.rank() >= b.rank() ? a : b).shape();
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    const int64_t a_size = a.shape()[axis];
    const int64_t b_size = b.shape()[axis];
    op.require(a_size == b_size || a_size == 1 || b_size == 1, "shapes {} and {} do not broadcast", a.shape(),
               b.shape());
    shape[axis] = a_size == 1 ? b_size : a_size;
  }
  Tensor y = op.output(shape, a.dtype());
  compute(y, Arithmetic{kind}, a, b);
  if (Op::records({a, b})) op.record(y, {a, b}, arithmetic_gradient(kind, a, b));
  return y;
}

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) { return arithmetic({"add", "AddV2"}, Operator::kAdd, a, b); }
Tensor operator-(const Tensor& a, const Tensor& b) {
  return arithmetic({"subtract", "Sub"}, Operator::kSubtract, a, b);
}
Tensor operator*(const Tensor& a, const Tensor& b) {
  return arithmetic({"multiply", "Mul"}, Operator::kMultiply, a, b);
}
Tensor operator/(const Tensor& a, const Tensor& b) {
  return arithmetic({"divide", "RealDiv"}, Operator::kDivide, a, b);
}

Tensor affine(const Tensor& x, float scale, float shift, DType dtype) {
  const Op op({"affine", "Affine"}, x);
  const Tensor input = op.input(x, "x");
  op.require(is_floating(dtype), "the result would be {}, expected a floating dtype", dtype);
  Tensor y = op.output(x.shape(), dtype);
  compute(y, kernels::Affine{scale, shift}, input);
  if (Op::records({input})) {
    op.record(y, {input},
              [scale](const Tensor& dy, Gradients& inputs) { compute(inputs.target(0), kernels::Affine{scale}, dy); });
  }
  return y;
}

Tensor relu(const Tensor& x) { return unary<kernels::Relu>({"relu", "Relu"}, x); }
Tensor relu6(const Tensor& x) { return unary<kernels::Relu6>({"relu6", "Relu6"}, x); }
Tensor sigmoid(const Tensor& x) { return unary<kernels::Sigmoid>({"sigmoid", "Sigmoid"}, x); }
Tensor silu(const Tensor& x) { return unary<kernels::Silu>({"silu", "Silu"}, x); }
Tensor softplus(const Tensor& x) { return unary<kernels::Softplus>({"softplus", "Softplus"}, x); }

}  // namespace berth
