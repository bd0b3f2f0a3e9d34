#include "berth/core/ops/indexing.h"

#include <utility>

#include "berth/core/ops/layout.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/scatter.h"
#include "kernels/faults.h"
#include "kernels/shared/indexing/indexing.h"
#include "placement/registry.h"

namespace berth {
namespace {

Tensor take_slices(const Op& op, const Tensor& x, int axis, const Tensor& given, int64_t skipped = -1) {
  const Tensor indices = index_input(op, given, "the indices", x.shape()[axis]);
  op.require(x.rank() - 1 + indices.rank() <= Shape::kMaxRank,
             "shape {} and indices of shape {} give more than {} axes", x.shape(), indices.shape(), Shape::kMaxRank);
  Shape shape(std::span(x.shape().begin(), axis));
  for (const int64_t size : indices.shape()) shape.push_back(size);
  for (int later = axis + 1; later < x.rank(); ++later) shape.push_back(x.shape()[later]);
  Tensor y = op.output(shape, x.dtype());
  Shape joined = x.shape();
  joined[axis] = indices.numel();
  const Tensor positions = along_axis(indices, x.rank(), axis);
  take(reshaped(y, joined), x, axis, positions);
  if (Op::records({x})) op.record(y, {x}, take_gradient(axis, positions, {.skipped = skipped}));
  return y;
}

}  // namespace

void take(const Tensor& y, const Tensor& x, int axis, const Tensor& indices) {
  if (y.numel() == 0) return;
  if (x.dtype() == DType::kInt64) {
    for (const bool high : {false, true}) take(halves(y, high), halves(x, high), axis, indices);
    return;
  }
  Shape strides = x.strides();
  kernels::Gather kernel{.size = x.shape()[axis], .index_stride = std::exchange(strides[axis], 0)};
  const Tensor starts = as_bits(view(x, y.shape(), strides));
  const Tensor* const inputs[] = {&starts, &indices};
  static_cast<kernels::MapKernel&>(kernel) = lay_out(as_bits(y), inputs, kernel.axes, kernel.out, kernel.inputs);
  runtime::launch(y.device(), kernel);
}

BackwardFunction take_gradient(int axis, const Tensor& indices, ScatterOptions options) {
  options.add = true;
  return [axis, options, indices = Saved(indices)](const Tensor& dy, Gradients& inputs) {
    const Target dx = inputs.packed_target(0);
    clear(dx);
    scatter_into(dx.tensor, axis, indices.get(), dy, options);
  };
}

Tensor index_input(const Op& op, const Tensor& indices, std::string_view role, int64_t size, int64_t ignored) {
  Tensor packed = as_packed(converted(op.input(indices, role), DType::kInt32));
  op.require(!is_floating(indices.dtype()) && indices.dtype() != DType::kBool,
             "{} are {}, expected int32, int64 or uint8", role, indices);
  op.require(indices.dtype() != DType::kInt64 || size <= INT32_MAX, "the axis has {} elements, expected under 2^31",
             size);
  const kernels::FaultReporter faults =
      kernels::fault_reporter(placement::backend_for_queries(op.device()),
                              fmt::format("got index {{}}, expected at least 0 and below {}", size));
  runtime::launch(op.device(), kernels::CheckIndices{{packed.numel()}, data<int32_t>(packed), size, ignored, faults});
  return packed;
}

void require_indices_fit(const Op& op, const Tensor& indices, const Tensor& x, int axis) {
  for (int other = 0; other < x.rank(); ++other) {
    op.require(indices.rank() == x.rank() && (other == axis || indices.shape()[other] <= x.shape()[other]),
               "the indices have shape {}, expected one that fits in {} on all but axis {}", indices.shape(), x.shape(),
               axis);
  }
}

void check_range(const Op& op, const Tensor& x, float low, float high, std::string_view message, const int32_t* used) {
  const Tensor packed = as_packed(x);
  const kernels::FaultReporter faults = kernels::fault_reporter(placement::backend_for_queries(op.device()), message);
  runtime::launch(op.device(), kernels::CheckRange{{x.numel()}, buffer(packed), used, low, high, faults});
}

Tensor gather(const Tensor& x, int axis, const Tensor& indices) {
  BERTH_TRACE_OP("gather", gather(x, axis, indices), x, axis, indices);
  const Op op({"gather", "GatherElements"}, x);
  Tensor source = op.input(x, "x");
  axis = op.axis(x, axis);
  const Tensor positions = index_input(op, indices, "the indices", x.shape()[axis]);
  require_indices_fit(op, indices, x, axis);
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis && indices.shape()[other] < x.shape()[other])
      source = slice(source, other, 0, indices.shape()[other]);
  }
  Tensor y = op.output(indices.shape(), x.dtype());
  take(y, source, axis, positions);
  if (Op::records({source})) op.record(y, {source}, take_gradient(axis, positions, {}));
  return y;
}

Tensor index_select(const Tensor& x, int axis, const Tensor& indices) {
  BERTH_TRACE_OP("index_select", index_select(x, axis, indices), x, axis, indices);
  const Op op({"index_select", "GatherV2"}, x);
  const Tensor source = op.input(x, "x");
  return take_slices(op, source, op.axis(x, axis), indices);
}

Tensor embedding(const Tensor& indices, const Tensor& weights, std::optional<int64_t> padding_index) {
  BERTH_TRACE_OP("embedding", embedding(indices, weights, padding_index), weights, indices, 0);
  const Op op({"embedding", "GatherV2"}, weights);
  const Tensor table = op.input(weights, "the table");
  op.require(table.rank() == 2, "the table has shape {}, expected [count, width]", table.shape());
  if (!padding_index) return take_slices(op, table, 0, indices);
  const int64_t count = rows(table);
  op.require(*padding_index >= -count && *padding_index < count, "the padding index is {}, expected {} to {}",
             *padding_index, -count, count - 1);
  return take_slices(op, table, 0, indices, (*padding_index + count) % count);
}

}  // namespace berth
