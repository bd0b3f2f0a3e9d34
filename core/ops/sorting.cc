#include "kernels/shared/indexing/sorting.h"

#include <utility>

#include "berth/core/ops/reduction.h"
#include "berth/host/thread_pool.h"
#include "core/op_trace.h"
#include "core/ops/scatter.h"
#include "host/divide_up.h"

namespace berth {
namespace {

using kernels::MergeRuns;
using kernels::SortRuns;

// `x` is packed, and not int64.
Tensor positions_by_32_bits(const Tensor& x, int64_t count, bool descending, bool is_unsigned) {
  const Device& device = x.device();
  const int64_t lines = rows(x);
  const int64_t length = cols(x);
  Shape shape = x.shape();
  shape[-1] = count;
  Tensor positions = allocate(device, shape, DType::kInt32);
  if (positions.numel() == 0) return positions;

  Tensor keys;
  const auto runs_of = [&](int64_t span) {
    kernels::SortedRuns runs{
        .length = length, .span = span, .count = divide_up(length, span), .pitch = std::min(span, count)};
    keys = runs.count > 1 ? allocate(device, {lines, runs.count, runs.pitch}, DType::kInt64) : Tensor();
    runs.keys = data<uint64_t>(keys);
    if (runs.count == 1) runs.positions = data<int32_t>(positions);
    return runs;
  };
  SortRuns first{.x = buffer(x), .is_unsigned = is_unsigned, .descending = descending};
  first.out = runs_of(has_few_threads(device) ? length : std::min<int64_t>(length, SortRuns::kShortRun));
  first.runs = lines * first.out.count;
  Tensor work;
  if (first.out.span > SortRuns::kShortRun) {
    first.runs_per_task = divide_up(lines, 4 * int64_t{num_threads()});
    first.selects = count * 8 <= length;
    const int64_t tasks = divide_up(lines, first.runs_per_task);
    work = allocate(device, {tasks, first.selects ? count : 2 * length}, DType::kInt64, MemoryUse::kScratch);
    first.work = data<uint64_t>(work);
  }
  static_cast<kernels::RowKernel&>(first) = {divide_up(first.runs, first.runs_per_task), 1,
                                             first.runs_per_task * first.out.span / (first.selects ? 8 : 1)};
  runtime::launch(device, first);

  for (kernels::SortedRuns runs = first.out; runs.count > 1;) {
    const Tensor held = std::exchange(keys, {});
    const MergeRuns merge{{held.numel()}, runs, runs_of(runs.span * MergeRuns::kWays)};
    runtime::launch(device, merge);
    runs = merge.out;
  }
  return positions;
}

Tensor taken(const Tensor& x, int axis, const Tensor& positions) {
  Tensor y = allocate(x.device(), positions.shape(), x.dtype());
  take(y, x, axis, positions);
  return y;
}

// The positions of the first `count` along an axis of the op's input.
Tensor positions_along(const Op& op, const Tensor& x, int axis, int64_t count, bool descending) {
  op.require(x.shape()[axis] <= INT32_MAX, "shape {} is too long on axis {}, expected under 2^31", x.shape(), axis);
  Shape swapped;
  for (int i = 0; i < x.rank(); ++i) swapped.push_back(i);
  std::swap(swapped[axis], swapped[-1]);
  if (axis + 1 == x.rank()) return sorted_positions(x, count, descending);
  return as_packed(permuted(sorted_positions(permuted(x, swapped), count, descending), swapped));
}

// Without `count`, it takes the whole axis.
Sorted first_sorted(OpName name, const Tensor& input, int axis, std::optional<int64_t> count, bool descending) {
  BERTH_TRACE_OP(name.function, first_sorted(name, input, axis, count, descending), input, axis, descending);
  const Op op(name, input);
  const Tensor x = op.input(input, "x");
  axis = op.axis(x, axis);
  const int64_t length = x.shape()[axis];
  op.require(!count || (*count >= 0 && *count <= length), "k is {}, expected 0 to the {} elements along axis {}",
             count.value_or(0), length, axis);
  const Tensor positions = positions_along(op, x, axis, count.value_or(length), descending);
  Sorted result{taken(x, axis, positions), positions};
  if (Op::records({x})) op.record(result.values, {x}, take_gradient(axis, positions, {.distinct = true}));
  return result;
}

}  // namespace

Tensor sorted_positions(const Tensor& x, int64_t count, bool descending) {
  if (x.dtype() != DType::kInt64) return positions_by_32_bits(as_packed(x), count, descending, false);
  // As the sort is stable, the low halves decide among equal high ones.
  const int last = x.rank() - 1;
  const Tensor by_low = positions_by_32_bits(clone(halves(x, false)), cols(x), descending, true);
  return taken(by_low, last, positions_by_32_bits(taken(halves(x, true), last, by_low), count, descending, false));
}

Sorted sort(const Tensor& x, int axis, bool descending) {
  return first_sorted({"sort", "Sort"}, x, axis, std::nullopt, descending);
}

Tensor argsort(const Tensor& x, int axis, bool descending) {
  if (is_tracing_ops()) return sort(x, axis, descending).indices;
  const Op op({"argsort", "ArgSort"}, x);
  const Tensor input = op.input(x, "x");
  axis = op.axis(x, axis);
  return positions_along(op, input, axis, x.shape()[axis], descending);
}

Sorted topk(const Tensor& x, int64_t k, int axis, bool largest) {
  return first_sorted({"topk", "TopKV2"}, x, axis, k, largest);
}

}  // namespace berth
