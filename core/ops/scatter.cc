#include "core/ops/scatter.h"

#include <bit>

#include "berth/core/ops/indexing.h"
#include "berth/host/thread_pool.h"
#include "core/op_trace.h"
#include "core/ops/operand.h"
#include "host/divide_up.h"
#include "kernels/shared/indexing/scatter.h"

namespace berth {
namespace {

using kernels::ScatterOperands;

// How the work is shared out does not change the order in which an element gets its terms.
void scatter_in_order(const Device& device, int64_t outer, const ScatterOperands& in) {
  kernels::ScatterInOrder kernel{.in = in};
  if (!has_few_threads(device)) {
    constexpr int64_t kVector = 8;
    kernel.width = in.add && !in.index_per_column && in.inner % kVector == 0 ? kVector : 1;
  } else if (in.index_per_column) {
    kernel.width = std::min<int64_t>(in.inner, 64);
  } else {
    kernel.width = in.inner;
    // Each shard reads every index, which costs little beside moving 32 columns.
    const int64_t wanted = std::clamp<int64_t>(in.inner / 32, 1, divide_up(num_threads(), outer));
    kernel.shards = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
  }
  kernel.strips = divide_up(in.inner, kernel.width);
  static_cast<kernels::RowKernel&>(kernel) = {outer * kernel.strips * kernel.shards, 1,
                                              in.count * kernel.width / kernel.shards / 16};
  runtime::launch(device, kernel);
}

void scatter_sorted(const Tensor& target, int64_t outer, ScatterOperands in, const Tensor& indices, bool distinct) {
  const Shape shape{in.index_per_outer ? outer : 1, in.count, in.index_per_column ? in.inner : 1};
  const Tensor lines = as_packed(transposed(reshaped(indices, shape)));
  const Tensor order = distinct ? Tensor() : sorted_positions(lines, in.count, false);
  const Tensor sorted = distinct ? lines : allocate_like(lines);
  if (!distinct) take(sorted, lines, 2, order);
  in.indices = data<int32_t>(sorted);

  const bool has_tree = in.add && !distinct && in.count > kernels::ScatterSorted::kRadix;
  const Tensor partial = has_tree ? allocate(target.device(), {outer, in.count, in.inner}, target.dtype()) : Tensor();
  kernels::ScatterSorted kernel{{outer * in.count, in.inner}, in, data<int32_t>(order), 1, buffer(partial)};
  do {
    runtime::launch(target.device(), kernel);
    kernel.step *= kernels::ScatterSorted::kRadix;
  } while (has_tree && kernel.step < in.count);
}

// The part of `x` that has `shape` on all but one axis.
Tensor corner(const Tensor& x, const Shape& shape, int axis) {
  Shape part = shape;
  part[axis] = x.shape()[axis];
  return view(x, part, x.strides());
}

// `source` has the shape that take() would give.
Tensor scattered(const Op& op, const Tensor& x, int axis, const Tensor& indices, const Tensor& source, bool add) {
  op.require(source.dtype() == x.dtype(), "the source is {}, expected x's {}", source, x.dtype());
  Tensor y = clone(x);
  scatter_into(corner(y, source.shape(), axis), axis, indices, source, {.add = add});
  if (!Op::records({x, source})) return y;

  op.record(y, {x, source}, [=, shape = source.shape(), saved = Saved(indices)](const Tensor& dy, Gradients& inputs) {
    const Tensor positions = saved.get();
    const Tensor part = corner(dy, shape, axis);
    if (inputs.needed(1)) {
      const Tensor dsource = allocate(dy.device(), shape, dy.dtype(), MemoryUse::kGradients);
      take(dsource, part, axis, positions);
      inputs.give(1, dsource);
    }
    if (inputs.needed(0) && !add) {
      const Tensor zeros = allocate(dy.device(), shape, dy.dtype());
      clear(zeros);
      scatter_into(part, axis, positions, zeros, {});
    }
    inputs.give(0, dy);
  });
  return y;
}

// `source` is a scalar, or has the indices' shape.
Tensor scatter_elements(OpName name, const Tensor& x, int axis, const Tensor& indices, const Tensor& source, bool add) {
  BERTH_TRACE_OP(name.function, scatter_elements(name, x, axis, indices, source, add), x, indices, source, axis);
  const Op op(name, x);
  // Indices that were broadcast from one line, as a graph network's are, stand for whole slices.
  bool is_line = true;
  for (int other = 0; other < x.rank(); ++other) {
    is_line = is_line && (other == axis || indices.impl().step_along(other - x.rank()) == 0);
  }
  const Tensor given =
      is_line && indices.numel() > 0 ? view(indices, {indices.shape()[axis]}, {indices.strides()[axis]}) : indices;
  const Tensor positions = index_input(op, given, "the indices", x.shape()[axis]);
  return scattered(op, op.input(x, "x"), axis,
                   given.rank() < x.rank() ? along_axis(positions, x.rank(), axis) : positions,
                   broadcast_to(op.input(source, "the source"), indices.shape()), add);
}

Tensor scatter_operand(OpName name, const Tensor& x, int axis, const Tensor& indices, const Operand& source, bool add) {
  const Op op(name.function, x.device());
  axis = op.axis(x, axis);
  require_indices_fit(op, indices, x, axis);
  Tensor values = source.tensor != nullptr ? *source.tensor : scalar_of(x.device(), source, x.dtype());
  for (int i = 0; i < x.rank() && values.rank() > 0; ++i) {
    op.require(values.rank() == x.rank() && values.shape()[i] >= indices.shape()[i],
               "the source has shape {}, expected one that holds the indices' {}", source.tensor->shape(),
               indices.shape());
    if (values.shape()[i] > indices.shape()[i]) values = slice(values, i, 0, indices.shape()[i]);
  }
  return scatter_elements(name, x, axis, indices, values, add);
}

}  // namespace

void scatter_into(const Tensor& target, int axis, const Tensor& indices, const Tensor& source,
                  const ScatterOptions& options) {
  if (target.numel() == 0 || source.numel() == 0) return;
  const Device& device = target.device();
  const DType wide = is_floating(target.dtype()) ? DType::kFloat32 : DType::kInt64;
  const DType dtype = options.add ? wide : target.dtype();
  if (!target.is_contiguous() || target.dtype() != dtype) {
    const Tensor work = allocate(device, target.shape(), dtype);
    copy(work, target);
    scatter_into(work, axis, indices, source, options);
    return copy(target, work);
  }

  const Tensor values = as_packed(dtype == DType::kInt64 ? converted(source, dtype) : source);
  const AroundAxis whole(target.shape(), axis);
  const AroundAxis given(indices.shape(), axis);
  const ScatterOperands in{.target = buffer(target),
                           .source = buffer(values),
                           .add = options.add,
                           .size = whole.length,
                           .count = given.length,
                           .inner = whole.inner,
                           .indices = data<int32_t>(indices),
                           .index_per_outer = given.outer > 1,
                           .index_per_column = given.inner > 1,
                           .skipped = options.skipped,
                           .weights = data(options.weights),
                           .shift = options.shift};
  // So many lines keep a GPU busy, even though each thread takes its indices in turn.
  constexpr int64_t kManyLines = 1 << 17;
  if (has_few_threads(device) || in.count <= 16 || whole.outer * whole.inner >= kManyLines) {
    scatter_in_order(device, whole.outer, in);
  } else {
    scatter_sorted(target, whole.outer, in, indices, options.distinct);
  }
}

Tensor scatter(const Tensor& x, int axis, const Tensor& indices, Operand source) {
  return scatter_operand({"scatter", "ScatterElements"}, x, axis, indices, source, false);
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, Operand source) {
  return scatter_operand({"scatter_add", "ScatterElementsAdd"}, x, axis, indices, source, true);
}

Tensor index_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source) {
  BERTH_TRACE_OP("index_add", index_add(x, axis, indices, source), x, indices, source, axis);
  const Op op({"index_add", "TensorScatterAdd"}, x);
  const Tensor input = op.input(x, "x");
  axis = op.axis(x, axis);
  const Tensor positions = index_input(op, indices, "the indices", x.shape()[axis]);
  op.require(indices.rank() <= 1, "the indices have shape {}, expected one axis", indices.shape());
  Shape shape = x.shape();
  shape[axis] = indices.numel();
  return scattered(op, input, axis, along_axis(positions, x.rank(), axis),
                   op.input(source, "the source", x.dtype(), shape), true);
}

Tensor one_hot(const Tensor& indices, int64_t classes, DType dtype) {
  BERTH_TRACE_OP("one_hot", one_hot(indices, classes, dtype), indices, classes);
  const Op op({"one_hot", "OneHot"}, indices);
  op.require(classes >= 1 && classes <= INT32_MAX, "got {} classes, expected 1 to 2^31 - 1", classes);
  const Tensor positions = index_input(op, indices, "the indices", classes);
  op.require(indices.rank() < Shape::kMaxRank, "shape {} has no room for a new axis", indices.shape());
  Shape shape = indices.shape();
  shape.push_back(classes);
  Tensor y = op.output(shape, dtype);
  fill(y, 0);
  shape[-1] = 1;
  const Tensor ones = op.output(shape, dtype);
  fill(ones, 1);
  scatter_into(y, indices.rank(), reshaped(positions, shape), ones, {});
  return y;
}

}  // namespace berth
