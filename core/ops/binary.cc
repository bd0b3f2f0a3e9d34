// The elementwise ops of two or three operands.
#include <utility>

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/precision.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/integers.h"
#include "core/ops/nn/fusion_hooks.h"
#include "core/ops/nn/norm_fusion.h"
#include "core/ops/operand.h"
#include "kernels/shared/elementwise/math.h"

namespace berth {
namespace {

using kernels::Arithmetic;
using kernels::Operator;

const Tensor& first_tensor(const Operand& a, const Operand& b) {
  static const Tensor none;
  return a.tensor != nullptr ? *a.tensor : b.tensor != nullptr ? *b.tensor : none;
}

// A number becomes an int32, int64 or float32 scalar.
Tensor operand_input(const Op& op, const Operand& operand, std::string_view role) {
  if (operand.tensor != nullptr) return op.input(*operand.tensor, role);
  const DType integer = std::in_range<int32_t>(operand.integer) ? DType::kInt32 : DType::kInt64;
  return scalar_of(op.device(), operand, is_exact_integer(operand) ? integer : DType::kFloat32);
}

DType mask_dtype(const Tensor& a, const Tensor& b) {
  return a.dtype() == DType::kBool && b.dtype() == DType::kBool ? DType::kBool : DType::kUInt8;
}

Tensor as_tensor(const Operand& operand) {
  if (operand.tensor != nullptr) return *operand.tensor;
  const OpTracer::Pause pause;
  return operand_input(Op({"constant", "Const"}), operand, "a number");
}

// The two operands of an op, on its device.
struct Pair {
  Pair(const Op& op, const Operand& left, const Operand& right)
      : a(operand_input(op, left, "a")), b(operand_input(op, right, "b")) {
    const std::optional<Shape> both = broadcast_shapes(a.shape(), b.shape());
    op.require(both.has_value(), "shapes {} and {} do not broadcast", a.shape(), b.shape());
    shape = *both;
    const auto yields = [](const Operand& own, const Tensor& x, const Tensor& other) {
      if (!is_floating(other.dtype())) return false;
      return own.tensor == nullptr || !is_floating(x.dtype()) ||
             (x.rank() == 0 && other.rank() > 0 && x.dtype() == DType::kFloat32);
    };
    if (yields(right, b, a)) {
      dtype = a.dtype();
    } else if (yields(left, a, b) || (a.dtype() == b.dtype() && is_floating(a.dtype()))) {
      dtype = b.dtype();
    } else if (!is_floating(a.dtype()) && !is_floating(b.dtype())) {
      dtype = a.dtype() == DType::kInt64 || b.dtype() == DType::kInt64 ? DType::kInt64 : DType::kInt32;
    } else if (shape.rank() == 0 && (a.dtype() == DType::kFloat32 || b.dtype() == DType::kFloat32)) {
      dtype = DType::kFloat32;
    }
  }

  DType result_dtype(const Op& op) const {
    op.require(dtype || MixedPrecisionScope::innermost() != nullptr, "got {} and {}, expected one dtype", a, b);
    return dtype.value_or(DType::kFloat32);
  }

  Tensor a;
  Tensor b;
  Shape shape;
  std::optional<DType> dtype;  // None for two floating dtypes.
};

// Gives an input the gradient function(operands), which has dy's shape, summed over the axes it was broadcast along.
template <class F, class... Operands>
void give_broadcast(Gradients& inputs, size_t input, const Tensor& dy, F function, const Operands&... operands) {
  const Target target = inputs.packed_target(input);
  if (target.tensor.shape() == dy.shape()) return compute(target, function, operands...);
  const Tensor whole = allocate(dy.device(), dy.shape(), DType::kFloat32);
  compute(whole, function, operands...);
  sum_to(target, whole);
}

BackwardFunction sum_gradient(float sign, const Tensor& a, const Tensor& y) {
  return [sign, a_is_like_y = a.shape() == y.shape() && a.dtype() == y.dtype()](const Tensor& dy, Gradients& inputs) {
    if (inputs.needed(1)) sum_to(inputs.packed_target(1), dy, sign);
    if (a_is_like_y) {
      inputs.give(0, dy);
    } else if (inputs.needed(0)) {
      sum_to(inputs.packed_target(0), dy);
    }
  };
}

BackwardFunction arithmetic_gradient(Operator kind, const Tensor& left, const Tensor& right, const Tensor& y) {
  if (kind == Operator::kAdd || kind == Operator::kSubtract)
    return sum_gradient(kind == Operator::kAdd ? 1 : -1, left, y);
  return [kind, saved = std::array{Saved(left), Saved(right)}](const Tensor& dy, Gradients& inputs) {
    for (const size_t own : {0, 1}) {
      if (!inputs.needed(own)) continue;
      const Tensor other = saved[1 - own].get();
      if (kind == Operator::kMultiply || (kind == Operator::kDivide && own == 0)) {
        give_broadcast(inputs, own, dy, Arithmetic{kind}, dy, other);
      } else if (kind == Operator::kDivide) {
        give_broadcast(inputs, own, dy, kernels::DivisorGradient(), dy, other, saved[own].get());
      } else if (kind == Operator::kMaximum) {
        give_broadcast(inputs, own, dy, kernels::MaximumGradient(), dy, saved[own].get(), other);
      } else {
        give_broadcast(inputs, own, dy, kernels::MaximumGradient(), dy, other, saved[own].get());
      }
    }
  };
}

Tensor arithmetic(OpName name, Operator kind, const Operand& left, const Operand& right) {
  BERTH_TRACE_OP(name.function, arithmetic(name, kind, left, right), as_tensor(left), as_tensor(right));
  const Op op(name, first_tensor(left, right));
  const Pair in(op, left, right);
  const DType dtype = in.result_dtype(op);
  Tensor y = op.output(in.shape, !is_floating(dtype) && kind == Operator::kDivide ? DType::kFloat32 : dtype);
  if (kind == Operator::kAdd && add_in_batch_norm(op, in.a, in.b, y)) return y;
  if (y.dtype() == DType::kInt64) {
    compute_integers(y, {.kind = kernels::IntegerOp::kArithmetic, .op = kind}, {&in.a, &in.b});
  } else if (y.dtype() == DType::kInt32) {
    compute(as_bits(y), kernels::IntegerArithmetic{kind}, as_bits(converted(in.a, dtype)),
            as_bits(converted(in.b, dtype)));
  } else if (kind != Operator::kAdd || !defer_residual_sum(y, in.a, in.b)) {
    compute(y, Arithmetic{kind}, in.a, in.b);
  }
  if (Op::records({in.a, in.b})) op.record(y, {in.a, in.b}, arithmetic_gradient(kind, in.a, in.b, y));
  return y;
}

// With a number and a floating tensor, one kernel does and nothing is saved.
Tensor linear_arithmetic(OpName name, Operator kind, const Operand& left, const Operand& right) {
  const Tensor& x = first_tensor(left, right);
  if ((left.tensor != nullptr && right.tensor != nullptr) || !x.defined() || !is_floating(x.dtype())) {
    return arithmetic(name, kind, left, right);
  }
  const auto number = static_cast<float>(left.tensor == nullptr ? left.number : right.number);
  // Adding -0 changes nothing, not even the sign of a zero.
  if (kind == Operator::kMultiply) return affine(x, number, -0.0F, x.dtype());
  if (kind == Operator::kAdd) return affine(x, 1, number, x.dtype());
  return left.tensor == nullptr ? affine(x, -1, number, x.dtype()) : affine(x, 1, -number, x.dtype());
}

Tensor compare(OpName name, kernels::Comparison comparison, const Operand& left, const Operand& right) {
  BERTH_TRACE_OP(name.function, compare(name, comparison, left, right), as_tensor(left), as_tensor(right));
  const Op op(name, first_tensor(left, right));
  const Pair in(op, left, right);
  Tensor y = op.output(in.shape, DType::kUInt8);
  if (in.dtype == DType::kInt64) {
    compute_integers(y, {.kind = kernels::IntegerOp::kComparison, .comparison = comparison}, {&in.a, &in.b});
  } else if (in.a.dtype() == DType::kInt32 && in.b.dtype() == DType::kInt32) {
    compute(y, kernels::IntegerComparison{comparison}, as_bits(in.a), as_bits(in.b));
  } else {
    // A number is rounded as the tensor's own values were, so that a bfloat16 0.1 equals 0.1.
    const auto rounded_like = [&in](const Operand& own, const Tensor& x) {
      return own.tensor == nullptr ? converted(x, in.dtype.value_or(x.dtype())) : x;
    };
    compute(y, comparison, rounded_like(left, in.a), rounded_like(right, in.b));
  }
  return y;
}

Tensor logical(OpName name, kernels::Logical function, const Tensor& left, const Tensor& right) {
  BERTH_TRACE_OP(name.function, logical(name, function, left, right), left, right);
  const Op op(name, left);
  const Pair in(op, left, right);
  Tensor y = op.output(in.shape, mask_dtype(in.a, in.b));
  compute(y, function, in.a, in.b);
  return y;
}

// As large as `x`, for a test of whether that is finite.
Tensor magnitude(const Tensor& x) { return is_floating(x.dtype()) ? abs(x.detach()) : x; }

}  // namespace

Tensor operator+(Operand a, Operand b) { return linear_arithmetic({"add", "AddV2"}, Operator::kAdd, a, b); }
Tensor operator-(Operand a, Operand b) { return linear_arithmetic({"subtract", "Sub"}, Operator::kSubtract, a, b); }
Tensor operator*(Operand a, Operand b) { return linear_arithmetic({"multiply", "Mul"}, Operator::kMultiply, a, b); }
Tensor operator/(Operand a, Operand b) { return arithmetic({"divide", "RealDiv"}, Operator::kDivide, a, b); }
Tensor operator-(const Tensor& x) { return x * -1; }
Tensor maximum(Operand a, Operand b) { return arithmetic({"maximum", "Maximum"}, Operator::kMaximum, a, b); }
Tensor minimum(Operand a, Operand b) { return arithmetic({"minimum", "Minimum"}, Operator::kMinimum, a, b); }

Tensor operator==(Operand a, Operand b) { return compare({"equal", "Equal"}, {.equal = true}, a, b); }
Tensor operator!=(Operand a, Operand b) {
  return compare({"not_equal", "NotEqual"}, {.less = true, .greater = true, .unordered = true}, a, b);
}
Tensor operator<(Operand a, Operand b) { return compare({"less", "Less"}, {.less = true}, a, b); }
Tensor operator<=(Operand a, Operand b) {
  return compare({"less_equal", "LessEqual"}, {.less = true, .equal = true}, a, b);
}
Tensor operator>(Operand a, Operand b) { return compare({"greater", "Greater"}, {.greater = true}, a, b); }
Tensor operator>=(Operand a, Operand b) {
  return compare({"greater_equal", "GreaterEqual"}, {.equal = true, .greater = true}, a, b);
}

Tensor logical_and(const Tensor& a, const Tensor& b) { return logical({"logical_and", "LogicalAnd"}, {true}, a, b); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return logical({"logical_or", "LogicalOr"}, {false}, a, b); }
Tensor logical_not(const Tensor& x) {
  return cast(compare({"logical_not", "LogicalNot"}, {.equal = true}, x, 0.0), mask_dtype(x, x));
}

Tensor isnan(const Tensor& x) { return compare({"isnan", "IsNan"}, {.unordered = true}, x, x); }
Tensor isinf(const Tensor& x) { return compare({"isinf", "IsInf"}, {.equal = true}, magnitude(x), INFINITY); }
Tensor isfinite(const Tensor& x) { return compare({"isfinite", "IsFinite"}, {.less = true}, magnitude(x), INFINITY); }

Tensor atan2(const Tensor& y, const Tensor& x) {
  BERTH_TRACE_OP("atan2", atan2(y, x), y, x);
  const Op op({"atan2", "Atan2"}, y);
  const Tensor high = op.floating_input(y, "y");
  const Tensor wide = op.floating_input(x, "x");
  const Pair in(op, high, wide);
  Tensor angle = op.output(in.shape, in.result_dtype(op));
  compute(angle, kernels::BinaryMath(kernels::LossValue<kernels::Atan2>()), high, wide);
  if (!Op::records({high, wide})) return angle;

  op.record(angle, {high, wide}, [high = Saved(high), wide = Saved(wide)](const Tensor& dy, Gradients& inputs) {
    for (const size_t own : {0, 1}) {
      const kernels::TernaryMath gradient(kernels::LossGradient<kernels::Atan2>{.by_target = own == 1});
      if (inputs.needed(own)) give_broadcast(inputs, own, dy, gradient, dy, high.get(), wide.get());
    }
  });
  return angle;
}

Tensor where(const Tensor& mask, Operand a, Operand b) {
  BERTH_TRACE_OP("where", where(mask, a, b), mask, as_tensor(a), as_tensor(b));
  const Op op({"where", "SelectV2"}, mask);
  const Tensor condition = op.input(mask, "the mask");
  op.require(is_mask(mask.dtype()), "the mask is {}, expected uint8, as a comparison gives, or bool", mask);
  const Pair in(op, a, b);
  const std::optional<Shape> shape = broadcast_shapes(mask.shape(), in.shape);
  op.require(shape.has_value(), "the mask's shape {} and the values' {} do not broadcast", mask.shape(), in.shape);
  Tensor y = op.output(*shape, mask_dtype(in.a, in.b) == DType::kBool ? DType::kBool : in.result_dtype(op));
  if (y.dtype() == DType::kInt64) {
    compute_integers(y, {.kind = kernels::IntegerOp::kSelect}, {&condition, &in.a, &in.b});
    return y;
  }
  const auto carried = [&y](const Tensor& x) {
    return y.dtype() == DType::kInt32 ? as_bits(converted(x, y.dtype())) : x;
  };
  compute(as_bits(y), kernels::Select(), condition, carried(in.a), carried(in.b));
  if (!Op::records({in.a, in.b})) return y;

  op.record(y, {in.a, in.b}, [condition = Saved(condition)](const Tensor& dy, Gradients& inputs) {
    const Tensor zero = scalar(dy.device(), 0);
    if (inputs.needed(0)) give_broadcast(inputs, 0, dy, kernels::Select(), condition.get(), dy, zero);
    if (inputs.needed(1)) give_broadcast(inputs, 1, dy, kernels::Select(), condition.get(), zero, dy);
  });
  return y;
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Operand value) {
  const Op op("masked_fill", x.device());
  op.require(is_mask(mask.dtype()) && broadcast_strides(mask, x.shape()),
             "the mask is {}, expected uint8 or bool, and a shape that broadcasts to {}", mask, x.shape());
  const Tensor filler = operand_as(op, value, x.dtype());
  op.require(broadcast_strides(filler, x.shape()).has_value(),
             "the value has shape {}, expected one that broadcasts to {}", filler.shape(), x.shape());
  return cast(where(to(mask, x.device()), filler, x), x.dtype());
}

}  // namespace berth
