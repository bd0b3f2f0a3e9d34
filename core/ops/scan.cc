// Running sums and products, and the product whose gradient they give.
#include "kernels/shared/reduction/scan.h"

#include <utility>

#include "berth/core/ops/layout.h"
#include "berth/core/ops/reduction.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "host/divide_up.h"

namespace berth {
namespace {

constexpr kernels::Arithmetic kMultiply{kernels::Operator::kMultiply};

// As kernels::Scan says. Both tensors have one shape.
struct Recurrence {
  Tensor factors;
  Tensor terms;
  bool reverse = false;
  bool exclusive = false;
};

Tensor scan(const Recurrence& of, int axis, DType dtype) {
  const Tensor factors = as_packed(of.factors);
  const Tensor terms = as_packed(of.terms);
  const Tensor& x = factors.defined() ? factors : terms;
  const Device& device = x.device();
  Tensor y = allocate(device, x.shape(), dtype);
  if (y.numel() == 0) return y;
  const auto [outer, length, inner] = AroundAxis(x.shape(), axis);
  const int64_t piece_length = std::min<int64_t>(length, has_few_threads(device) ? 4096 : 32);
  const int64_t pieces = divide_up(length, piece_length);
  kernels::Scan kernel{{outer * pieces, inner, piece_length},
                       buffer(factors),
                       buffer(terms),
                       length,
                       piece_length,
                       pieces,
                       of.reverse,
                       of.exclusive};
  Tensor piece_ends;
  if (pieces > 1) {
    const DType wide = is_floating(dtype) ? DType::kFloat32 : DType::kInt64;
    const Shape shape{outer, pieces, inner};
    const Recurrence of_pieces{factors.defined() ? allocate(device, shape, wide) : Tensor(),
                               terms.defined() ? allocate(device, shape, wide) : Tensor()};
    kernels::Scan summary = kernel;
    summary.piece_factors = buffer(of_pieces.factors);
    summary.piece_terms = buffer(of_pieces.terms);
    runtime::launch(device, summary);
    piece_ends = scan(of_pieces, 1, wide);
  }
  kernel.piece_ends = buffer(piece_ends);
  kernel.out = buffer(y);
  runtime::launch(device, kernel);
  return y;
}

Tensor floating_or_int64(const Op& op, const Tensor& x) {
  const Tensor input = op.input(x, "x");
  return is_floating(x.dtype()) ? input : converted(input, DType::kInt64);
}

Tensor product(const Tensor& input, int axis, bool keep_axis, bool widen) {
  BERTH_TRACE_OP("prod", product(input, axis, keep_axis, widen), input, keep_axis, 0, axis);
  const Op op({"prod", "Prod"}, input);
  const Tensor x = floating_or_int64(op, input);
  axis = op.axis(x, axis);
  Shape kept = x.shape();
  const int64_t length = std::exchange(kept[axis], 1);
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (keep_axis || i != axis) shape.push_back(kept[i]);
  }
  Tensor y = op.output(shape, widen && is_floating(x.dtype()) ? DType::kFloat32 : x.dtype());
  if (is_floating(x.dtype())) {
    fold(y, kept, x, kernels::Fold::kProduct);
  } else if (length > 0) {
    copy(reshaped(y, kept), narrow(scan({.factors = x}, axis, x.dtype()), axis, length - 1, 1));
  } else {
    fill(y, 1);
  }
  if (!Op::records({x})) return y;

  // The product of the others, with no division by what may be zero.
  op.record(y, {x}, [axis, kept, saved = Saved(x)](const Tensor& dy, Gradients& inputs) {
    const Tensor values = as_packed(saved.get());
    const Tensor before = scan({.factors = values, .exclusive = true}, axis, DType::kFloat32);
    compute(before, kMultiply, before, reshaped(as_packed(dy), kept));
    compute(inputs.target(0), kMultiply, before,
            scan({.factors = values, .reverse = true, .exclusive = true}, axis, DType::kFloat32));
  });
  return y;
}

}  // namespace

Tensor cumsum(const Tensor& x, int axis) {
  BERTH_TRACE_OP("cumsum", cumsum(x, axis), x, axis);
  const Op op({"cumsum", "Cumsum"}, x);
  const Tensor input = floating_or_int64(op, x);
  axis = op.axis(x, axis);
  Tensor y = scan({.terms = input}, axis, input.dtype());
  if (!Op::records({input})) return y;

  op.record(y, {input}, [axis](const Tensor& dy, Gradients& inputs) {
    inputs.give(0, scan({.terms = dy, .reverse = true}, axis, dy.dtype()));
  });
  return y;
}

Tensor cumprod(const Tensor& x, int axis) {
  BERTH_TRACE_OP("cumprod", cumprod(x, axis), x, axis);
  const Op op({"cumprod", "Cumprod"}, x);
  const Tensor input = floating_or_int64(op, x);
  axis = op.axis(x, axis);
  Tensor y = scan({.factors = input}, axis, input.dtype());
  if (!Op::records({input})) return y;

  // dx[i] is the product before i, times dy[i] + x[i + 1] * (dy[i + 1] + x[i + 2] * (...)).
  op.record(y, {input}, [axis, saved = Saved(input)](const Tensor& dy, Gradients& inputs) {
    if (dy.numel() == 0) return clear(inputs.target(0));
    const Tensor values = saved.get();
    const int64_t last = dy.shape()[axis] - 1;
    const Tensor next = allocate_like(values);
    copy(narrow(next, axis, 0, last), narrow(values, axis, 1, last));
    clear(narrow(next, axis, last, 1));
    compute(inputs.target(0), kMultiply, scan({.factors = values, .exclusive = true}, axis, DType::kFloat32),
            scan({.factors = next, .terms = dy, .reverse = true}, axis, DType::kFloat32));
  });
  return y;
}

Tensor prod(const Tensor& x) { return product(flatten(x), 0, false, true); }
Tensor prod(const Tensor& x, int axis, bool keep_axis) { return product(x, axis, keep_axis, false); }

}  // namespace berth
