#include "berth/core/ops/reduction.h"

#include <utility>

#include "berth/core/ops/elementwise.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "kernels/faults.h"
#include "kernels/shared/elementwise/math.h"
#include "placement/registry.h"

namespace berth {
namespace {

using kernels::Fold;

// Folds the middle axis of packed x[outer, length, inner]. A long axis is folded in pieces and then those, which gives
// every thread work and adds in a tree. The pieces depend on the shape alone, and so does the result.
void fold_middle(const Target& out, const Tensor& x, int64_t outer, int64_t length, int64_t inner, Fold kind,
                 float scale, const Tensor& sought = {}) {
  if (outer * inner == 0) return;
  const int64_t piece_length = std::clamp<int64_t>(length, 1, inner == 1 ? 8192 : 64);
  const int64_t pieces = std::max<int64_t>((length + piece_length - 1) / piece_length, 1);
  const Target partial = pieces == 1 ? out : allocate(x.device(), {outer, pieces, inner}, DType::kFloat32);
  const kernels::FoldOperands operands{kind,
                                       buffer(x),
                                       length,
                                       piece_length,
                                       pieces,
                                       buffer(sought),
                                       buffer(partial.tensor),
                                       pieces == 1 ? scale : 1,
                                       partial.accumulate};
  if (inner == 1) {
    runtime::launch(x.device(), kernels::FoldAlongRows{{outer * pieces, piece_length}, operands});
  } else {
    runtime::launch(x.device(), kernels::FoldDownColumns{{outer * pieces, inner, piece_length}, operands});
  }
  if (pieces > 1)
    fold_middle(out, partial.tensor, outer, pieces, inner, kind == Fold::kFind ? Fold::kMin : kind, scale);
}

int64_t elements_from(const Shape& shape, int axis) {
  return Shape(std::span(shape.begin() + axis, shape.end())).numel();
}

// The shapes of one call.
struct Folding {
  Folding(const Op& op, const Tensor& x, const Axes& axes, bool keep_axes) : kept(x.shape()) {
    bool folded[Shape::kMaxRank] = {};
    for (const int64_t listed : axes.list) {
      const int axis = op.axis(x, static_cast<int>(std::clamp<int64_t>(listed, INT32_MIN, INT32_MAX)));
      op.require(!std::exchange(folded[axis], true), "got axes {}, expected each at most once", axes.list);
      count *= std::exchange(kept[axis], 1);
    }
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (keep_axes || !folded[axis]) result.push_back(kept[axis]);
    }
  }

  // A tensor of the result's shape, ready to broadcast to x.
  Tensor spread(const Tensor& y) const { return reshaped(as_packed(y), kept); }

  Shape kept;  // With ones on the folded axes.
  Shape result;
  int64_t count = 1;  // Folded into each element.
};

Axes all_axes(const Tensor& x) {
  Shape axes;
  for (int axis = 0; x.defined() && axis < x.rank(); ++axis) axes.push_back(axis);
  return axes;
}

// The exact fold of an integer tensor, or the position of its extreme.
Tensor fold_integers(const Op& op, const Tensor& x, const Folding& shapes, Fold kind, bool position = false) {
  constexpr int64_t kPieceLength = 64;
  Tensor y = op.output(shapes.result, x.dtype() == DType::kInt64 ? DType::kInt64 : DType::kInt32);
  if (y.numel() == 0) return y;
  Shape folded_last;
  for (const bool folded : {false, true}) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if ((shapes.kept[axis] != x.shape()[axis]) == folded) folded_last.push_back(axis);
    }
  }
  const Tensor values = as_packed(permuted(x, folded_last));
  kernels::FoldIntegers kernel{.fold = kind, .position = position, .x = buffer(values), .piece_length = kPieceLength};
  if (kind == Fold::kSum) {
    kernel.overflow = kernels::fault_reporter(placement::backend_for_queries(op.device()),
                                              "the result does not fit int32; cast the tensor to int64 first");
  }
  Tensor partial;
  for (kernel.length = shapes.count;; kernel.length = kernel.pieces) {
    kernel.pieces = std::max<int64_t>((kernel.length + kPieceLength - 1) / kPieceLength, 1);
    kernel.count = y.numel() * kernel.pieces;
    const Tensor out = kernel.pieces == 1 ? y : op.output({kernel.count}, DType::kInt64);
    kernel.partial = data<int64_t>(partial);
    kernel.out = buffer(out).data;
    runtime::launch(op.device(), kernel);
    if (kernel.pieces == 1) return y;
    partial = out;
  }
}

Tensor total(OpName name, const Tensor& input, const std::optional<Axes>& axes, bool keep_axes, bool average) {
  BERTH_TRACE_OP(name.function, total(name, input, axes, keep_axes, average), input, keep_axes, 0,
                 axes.value_or(all_axes(input)).list);
  const Op op(name, input);
  const Tensor x = op.input(input, "x");
  const Folding shapes(op, x, axes.value_or(all_axes(x)), keep_axes);
  if (!average && !is_floating(x.dtype())) return fold_integers(op, x, shapes, Fold::kSum);
  const float scale = average ? 1 / static_cast<float>(shapes.count) : 1;
  Tensor y = op.output(shapes.result, axes && is_floating(x.dtype()) ? x.dtype() : DType::kFloat32);
  fold(y, shapes.kept, x, Fold::kSum, scale);
  if (Op::records({x})) {
    op.record(y, {x}, [shapes, scale](const Tensor& dy, Gradients& inputs) {
      compute(inputs.target(0), kernels::Affine{scale}, shapes.spread(dy));
    });
  }
  return y;
}

Tensor extreme(OpName name, Fold kind, const Tensor& input, const Axes& axes, bool keep_axes) {
  BERTH_TRACE_OP(name.function, extreme(name, kind, input, axes, keep_axes), input, keep_axes, 0, axes.list);
  const Op op(name, input);
  const Tensor x = op.input(input, "x");
  const Folding shapes(op, x, axes, keep_axes);
  op.require(shapes.count > 0, "shape {} has no elements along axes {}, expected at least one", x.shape(), axes.list);
  if (!is_floating(x.dtype()) && !is_mask(x.dtype())) return fold_integers(op, x, shapes, kind);
  Tensor y = op.output(shapes.result, x.dtype());
  fold(y, shapes.kept, x, kind);
  if (!Op::records({x})) return y;

  op.record(y, {x}, [shapes, x = Saved(x), y = Saved(y)](const Tensor& dy, Gradients& inputs) {
    const Tensor values = x.get();
    const Tensor ties = allocate_like(values);
    compute(ties, kernels::Comparison{.equal = true}, values, shapes.spread(y.get()));
    const Tensor share = allocate(dy.device(), shapes.kept, DType::kFloat32);
    sum_to(share, ties);
    compute(share, kernels::Arithmetic{kernels::Operator::kDivide}, shapes.spread(dy), share);
    compute(inputs.target(0), kernels::Arithmetic{kernels::Operator::kMultiply}, ties, share);
  });
  return y;
}

Tensor position_of_extreme(OpName name, Fold kind, const Tensor& input, int axis, bool keep_axis) {
  BERTH_TRACE_OP(name.function, position_of_extreme(name, kind, input, axis, keep_axis), input, keep_axis, 0, axis);
  const Op op(name, input);
  const Tensor x = as_packed(op.input(input, "x"));
  const Folding shapes(op, x, axis, keep_axis);
  op.require(shapes.count >= 1 && shapes.count <= kernels::kMaxCounted,
             "shape {} has {} elements along axis {}, expected 1 to 2^24", x.shape(), shapes.count, axis);
  if (x.dtype() == DType::kInt32) return fold_integers(op, x, shapes, kind, /*position=*/true);
  if (x.dtype() == DType::kInt64) {
    const Tensor is_extreme = x == shapes.spread(fold_integers(op, x, shapes, kind));
    return position_of_extreme(name, Fold::kMax, is_extreme, axis, keep_axis);
  }
  Tensor y = op.output(shapes.result, DType::kInt32);
  if (y.numel() == 0) return y;
  const Tensor best = op.output(shapes.kept, DType::kFloat32);
  const int64_t inner = elements_from(x.shape(), op.axis(x, axis) + 1);
  fold_middle(best, x, y.numel() / inner, shapes.count, inner, kind, 1);
  fold_middle(y, x, y.numel() / inner, shapes.count, inner, Fold::kFind, 1, best);
  return y;
}

// Whether any element of a mask is true. Unlike max(), it takes an empty axis.
Tensor any_true(OpName name, const Tensor& input, const Axes& axes, bool keep_axes) {
  BERTH_TRACE_OP("max", any_true(name, input, axes, keep_axes), input, keep_axes, 0, axes.list);
  const Op op(name, input);
  const Tensor mask = op.input(input, "x");
  const Folding shapes(op, mask, axes, keep_axes);
  Tensor y = op.output(shapes.result, mask.dtype());
  fold(y, shapes.kept, mask, Fold::kMax);
  return y;
}

}  // namespace

void fold(const Target& out, const Shape& kept, const Tensor& x, Fold kind, float scale) {
  const Shape& shape = x.shape();
  const auto is_folded = [&](int axis) {
    const int from_end = axis - shape.rank();
    return shape[axis] != 1 && (from_end < -kept.rank() || kept[from_end] == 1);
  };
  int end = shape.rank();
  while (end > 0 && !is_folded(end - 1)) --end;
  if (end == 0) return compute({reshaped(out.tensor, shape), out.accumulate}, kernels::Affine{scale, -0.0F}, x);

  // Each run of adjacent axes is one pass. The outermost go first, while the rows that they add are long.
  Tensor values = as_packed(x);
  int64_t outer = 1;
  for (int axis = 0; axis < end;) {
    int64_t length = 1;
    for (; !is_folded(axis); ++axis) outer *= shape[axis];
    for (; axis < end && (is_folded(axis) || shape[axis] == 1); ++axis) length *= shape[axis];
    const int64_t inner = elements_from(shape, axis);
    const Target next = axis == end ? out : allocate(x.device(), {outer, inner}, DType::kFloat32);
    fold_middle(next, values, outer, length, inner, kind, axis == end ? scale : 1);
    values = next.tensor;
  }
}

Tensor sum(const Tensor& x) { return total({"sum", "Sum"}, x, std::nullopt, false, false); }
Tensor mean(const Tensor& x) { return total({"mean", "Mean"}, x, std::nullopt, false, true); }
Tensor sum(const Tensor& x, const Axes& axes, bool keep_axes) {
  return total({"sum", "Sum"}, x, axes, keep_axes, false);
}
Tensor mean(const Tensor& x, const Axes& axes, bool keep_axes) {
  return total({"mean", "Mean"}, x, axes, keep_axes, true);
}

Tensor var(const Tensor& x, const Axes& axes, bool keep_axes, int correction) {
  BERTH_TRACE_OP("var", var(x, axes, keep_axes, correction), x, keep_axes, correction, axes.list);
  const Op op({"var", "Variance"}, x);
  const Tensor input = op.floating_input(x, "x");
  const Folding shapes(op, x, axes, keep_axes);
  const float scale = 1 / static_cast<float>(std::max<int64_t>(shapes.count - correction, 0));
  const Tensor means = op.output(shapes.kept, DType::kFloat32);
  sum_to(means, input, 1 / static_cast<float>(shapes.count));
  const Tensor squares = op.output(x.shape(), DType::kFloat32);
  compute(squares, kernels::LossValue<kernels::SquaredError>(), input, means);
  Tensor y = op.output(shapes.result, x.dtype());
  fold(y, shapes.kept, squares, Fold::kSum, scale);
  if (Op::records({input})) {
    op.record(y, {input}, [shapes, scale, means, x = Saved(input)](const Tensor& dy, Gradients& inputs) {
      const kernels::LossGradient<kernels::SquaredError> gradient{.scale = scale};
      compute(inputs.target(0), gradient, shapes.spread(dy), x.get(), means);
    });
  }
  return y;
}

Tensor logsumexp(const Tensor& x, const Axes& axes, bool keep_axes) {
  BERTH_TRACE_OP("logsumexp", logsumexp(x, axes, keep_axes), x, keep_axes, 0, axes.list);
  const Op op({"logsumexp", "LogSumExp"}, x);
  const Tensor input = op.floating_input(x, "x");
  const Folding shapes(op, x, axes, keep_axes);
  const Tensor largest = op.output(shapes.kept, DType::kFloat32);
  fold(largest, shapes.kept, input, Fold::kMax);
  const Tensor powers = op.output(x.shape(), DType::kFloat32);
  compute(powers, kernels::BinaryMath(kernels::ShiftedExp()), input, largest);
  const Tensor totals = allocate_like(largest);
  sum_to(totals, powers);
  Tensor y = op.output(shapes.result, x.dtype());
  compute(reshaped(y, shapes.kept), kernels::BinaryMath(kernels::ShiftedExp{.inverse = true}), totals, largest);
  if (!Op::records({input})) return y;

  op.record(y, {input}, [shapes, largest, totals, x = Saved(input)](const Tensor& dy, Gradients& inputs) {
    const Tensor share = allocate_like(totals);
    compute(share, kernels::Arithmetic{kernels::Operator::kDivide}, shapes.spread(dy), totals);
    compute(inputs.target(0), kernels::TernaryMath(kernels::LogSumExpGradient()), share, x.get(), largest);
  });
  return y;
}

Tensor any(const Tensor& x) { return any(x, all_axes(x)); }
Tensor all(const Tensor& x) { return all(x, all_axes(x)); }
Tensor any(const Tensor& x, const Axes& axes, bool keep_axes) {
  return any_true({"any", "Any"}, x.dtype() == DType::kBool ? x : x != 0, axes, keep_axes);
}
Tensor all(const Tensor& x, const Axes& axes, bool keep_axes) {
  return logical_not(any_true({"all", "All"}, logical_not(x), axes, keep_axes));
}

Tensor max(const Tensor& x) { return max(x, all_axes(x)); }
Tensor min(const Tensor& x) { return min(x, all_axes(x)); }
Tensor max(const Tensor& x, const Axes& axes, bool keep_axes) {
  return extreme({"max", "Max"}, Fold::kMax, x, axes, keep_axes);
}
Tensor min(const Tensor& x, const Axes& axes, bool keep_axes) {
  return extreme({"min", "Min"}, Fold::kMin, x, axes, keep_axes);
}

Tensor argmax(const Tensor& x, int axis, bool keep_axis) {
  return position_of_extreme({"argmax", "ArgMax"}, Fold::kMax, x, axis, keep_axis);
}
Tensor argmin(const Tensor& x, int axis, bool keep_axis) {
  return position_of_extreme({"argmin", "ArgMin"}, Fold::kMin, x, axis, keep_axis);
}

}  // namespace berth
