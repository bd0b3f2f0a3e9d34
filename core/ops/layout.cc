#include "berth/core/ops/layout.h"

#include <utility>

#include "core/op_trace.h"
#include "core/ops/building_blocks.h"

namespace berth {
namespace {

// Whether each part starts where the one before it ends, in a buffer for results. Other memory is not shared, as a
// write to the concatenation would change its parts.
bool side_by_side(const std::vector<Tensor>& parts, int axis) {
  const TensorImpl& first = parts[0].impl();
  if (!first.storage->is_output_buffer()) return false;
  int64_t offset = first.offset;
  for (const Tensor& part : parts) {
    const TensorImpl& next = part.impl();
    if (next.storage != first.storage || next.strides != first.strides || next.offset != offset) return false;
    offset += next.shape[axis] * next.strides[axis];
  }
  return true;
}

// Gives a concatenation of channels a recipe, if all its parts have one.
void join_recipes(const Tensor& result, const std::vector<Tensor>& parts) {
  std::vector<std::pair<RecomputePtr, int64_t>> recipes;
  Sources sources;
  int depth = 0;
  std::vector<NormalizedChannels> normalized;
  int64_t joined = 0;
  for (const Tensor& part : parts) {
    const RecomputePtr recipe = recipe_of(part);
    if (!recipe) return;
    recipes.emplace_back(recipe, cols(part));
    sources.insert(sources.end(), recipe->sources.begin(), recipe->sources.end());
    depth = std::max(depth, recipe->depth);
    recipe->list_normalized(0, cols(part), joined, normalized);
    joined += cols(part);
  }
  const auto write = [recipes](const Tensor& out, int64_t first_channel) {
    int64_t start = -first_channel;  // Of the next part, among out's channels.
    for (const auto& [recipe, channels] : recipes) {
      const int64_t begin = std::max<int64_t>(start, 0);
      const int64_t end = std::min(start + channels, cols(out));
      if (begin < end) recipe->write(narrow(out, -1, begin, end - begin), begin - start);
      start += channels;
    }
  };
  set_recipe(result, {write, depth, sources, std::move(normalized)});
}

// A view of `x` with an axis of size one put in before `axis`, or with that axis left out.
Tensor with_unit_axis(const Tensor& x, int axis, bool present) {
  Shape shape;
  Shape strides;
  for (int i = 0; i <= x.rank(); ++i) {
    if (i == axis && present) {
      shape.push_back(1);
      strides.push_back(i < x.rank() ? x.shape()[i] * x.strides()[i] : 1);
    }
    if (i == x.rank() || (i == axis && !present)) continue;
    shape.push_back(x.shape()[i]);
    strides.push_back(x.strides()[i]);
  }
  return view(x, shape, strides);
}

Tensor change_unit_axis(const Op& op, const Tensor& x, int axis, bool present) {
  Tensor result = with_unit_axis(x, axis, present);
  if (Op::records({x})) {
    op.record(result, {x},
              [=](const Tensor& dy, Gradients& inputs) { inputs.give(0, with_unit_axis(dy, axis, !present)); });
  }
  return result;
}

// The parts on the op's device. In a MixedPrecisionScope, several floating dtypes all become float32.
std::vector<Tensor> part_inputs(const Op& op, const std::vector<Tensor>& parts) {
  op.require(!parts.empty(), "got no tensors, expected at least one");
  std::vector<Tensor> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.push_back(op.input(part, "a part"));
  for (size_t i = 1; i < inputs.size(); ++i) inputs[0] = promoted_with(inputs[0], inputs[i]);
  for (size_t i = 1; i < inputs.size(); ++i) inputs[i] = promoted_with(inputs[i], inputs[0]);
  return inputs;
}

Tensor join(const Op& op, const std::vector<Tensor>& inputs, int axis, bool may_share) {
  axis = op.axis(inputs[0], axis);
  Shape shape = inputs[0].shape();
  std::vector<int64_t> starts{0};
  for (const Tensor& part : inputs) {
    if (part.rank() == shape.rank()) shape[axis] = part.shape()[axis];
    op.require(part.shape() == shape && part.dtype() == inputs[0].dtype(),
               "got {} and {}, expected one dtype, and shapes that differ only on axis {}", inputs[0], part, axis);
    starts.push_back(starts.back() + shape[axis]);
  }
  shape[axis] = starts.back();

  const auto piece = [axis, starts](const Tensor& whole, size_t i) {
    return narrow(whole, axis, starts[i], starts[i + 1] - starts[i]);
  };
  const bool in_place = may_share && side_by_side(inputs, axis);
  Tensor result = in_place ? view(inputs[0], shape, inputs[0].strides()) : op.output(shape, inputs[0].dtype());
  for (size_t i = 0; !in_place && i < inputs.size(); ++i) copy(piece(result, i), inputs[i]);
  if (!Op::records(inputs)) return result;

  op.record(result, inputs, [piece, count = inputs.size()](const Tensor& dy, Gradients& gradients) {
    for (size_t i = 0; i < count; ++i) gradients.give(i, piece(dy, i));
  });
  if (axis + 1 == shape.rank()) join_recipes(result, inputs);
  return result;
}

}  // namespace

Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step) {
  BERTH_TRACE_OP("slice", slice(x, axis, begin, end, step), x, axis, begin, end, step);
  const Op op("slice", x.device());
  axis = op.axis(x, axis);
  op.require(0 <= begin && begin <= end && end <= x.shape()[axis], "[{}, {}) is not a range within axis {} of shape {}",
             begin, end, axis, x.shape());
  op.require(step >= 1, "the step is {}, expected at least 1; flip() reverses an axis", step);
  const auto part = [axis, begin, step, count = begin < end ? (end - begin - 1) / step + 1 : 0](const Tensor& whole) {
    Shape shape = whole.shape();
    Shape strides = whole.strides();
    shape[axis] = count;
    strides[axis] *= count > 1 ? step : 1;
    return view(whole, shape, strides, begin * whole.strides()[axis]);
  };
  Tensor result = part(x);
  if (!Op::records({x})) return result;

  op.record(result, {x}, [part](const Tensor& dy, Gradients& inputs) {
    const Target dx = inputs.target(0);
    clear(dx);
    copy({part(dx.tensor), dx.accumulate}, dy);
  });
  if (const RecomputePtr whole = recipe_of(x); whole && axis + 1 == x.rank() && step == 1) {
    std::vector<NormalizedChannels> normalized;
    whole->list_normalized(begin, end - begin, 0, normalized);
    set_recipe(result, {[whole, begin](const Tensor& out, int64_t first) { whole->write(out, begin + first); },
                        whole->depth, whole->sources, std::move(normalized)});
  }
  return result;
}

Tensor permute(const Tensor& x, const Shape& axes) {
  BERTH_TRACE_OP("permute", permute(x, axes), x, axes);
  const Op op("permute", x.device());
  Shape inverse;
  for (int i = 0; i < x.rank(); ++i) inverse.push_back(-1);
  bool valid = axes.rank() == x.rank();
  for (int i = 0; valid && i < x.rank(); ++i) {
    valid = axes[i] >= -x.rank() && axes[i] < x.rank() && std::exchange(inverse[static_cast<int>(axes[i])], i) < 0;
  }
  op.require(valid, "got axes {}, expected each axis of shape {} once", axes, x.shape());
  Tensor result = permuted(x, axes);
  if (Op::records({x})) {
    op.record(result, {x}, [inverse](const Tensor& dy, Gradients& inputs) { inputs.give(0, permuted(dy, inverse)); });
  }
  return result;
}

Tensor transpose(const Tensor& x, int first, int second) {
  const Op op("transpose", x.device());
  Shape axes;
  for (int axis = 0; axis < x.rank(); ++axis) axes.push_back(axis);
  std::swap(axes[op.axis(x, first)], axes[op.axis(x, second)]);
  return permute(x, axes);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  BERTH_TRACE_OP("unsqueeze", unsqueeze(x, axis), x);
  const Op op("unsqueeze", x.device());
  op.require(axis >= -x.rank() - 1 && axis <= x.rank() && x.rank() < Shape::kMaxRank,
             "shape {} has no room for a new axis {}", x.shape(), axis);
  return change_unit_axis(op, x, axis < 0 ? axis + x.rank() + 1 : axis, true);
}

Tensor squeeze(const Tensor& x, int axis) {
  BERTH_TRACE_OP("squeeze", squeeze(x, axis), x);
  const Op op("squeeze", x.device());
  op.require(x.shape()[op.axis(x, axis)] == 1, "got axis {} of shape {}, expected one of size 1", axis, x.shape());
  return change_unit_axis(op, x, op.axis(x, axis), false);
}

Tensor select(const Tensor& x, int axis, int64_t index) {
  const Op op("select", x.device());
  const int64_t size = x.shape()[op.axis(x, axis)];
  op.require(index >= -size && index < size, "axis {} of shape {} has no index {}", axis, x.shape(), index);
  if (index < 0) index += size;
  return squeeze(slice(x, axis, index, index + 1), axis);
}

std::vector<Tensor> split(const Tensor& x, int axis, int64_t size) {
  const Op op("split", x.device());
  op.require(size >= 1, "the size is {}, expected at least 1", size);
  std::vector<Tensor> parts;
  for (int64_t begin = 0, left = x.shape()[op.axis(x, axis)]; left > 0;) {
    const int64_t length = std::min(size, left);
    parts.push_back(slice(x, axis, begin, begin + length));
    begin += length;
    left -= length;
  }
  return parts;
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  BERTH_TRACE_OP("broadcast_to", broadcast_to(x, shape), x);
  const Op op("broadcast_to", x.device());
  const std::optional<Shape> strides = broadcast_strides(x, shape);
  op.require(shape.numel() >= 0 && strides, "shape {} does not broadcast to {}", x.shape(), shape);
  Tensor result = view(x, shape, *strides);
  if (Op::records({x})) {
    op.record(result, {x}, [](const Tensor& dy, Gradients& inputs) { sum_to(inputs.packed_target(0), dy); });
  }
  return result;
}

Tensor reshape(const Tensor& x, Shape shape) {
  BERTH_TRACE_OP("reshape", reshape(x, shape), x);
  const Op op("reshape", x.device());
  const Shape asked = shape;
  if (const int64_t* unknown = std::find(shape.begin(), shape.end(), -1); unknown != shape.end()) {
    int64_t& size = shape[static_cast<int>(unknown - shape.begin())];
    size = 1;
    op.require(std::all_of(shape.begin(), shape.end(), [](int64_t other) { return other > 0; }),
               "shape {} does not determine the size of its -1", asked);
    size = x.numel() / shape.numel();
  }
  op.require(shape.numel() == x.numel(), "shape {} cannot hold the {} elements of {}", asked, x.numel(), x.shape());
  Tensor result = reshaped(as_packed(x), shape);
  if (Op::records({x})) {
    op.record(result, {x}, [original = x.shape()](const Tensor& dy, Gradients& inputs) {
      inputs.give(0, reshaped(as_packed(dy), original));
    });
  }
  return result;
}

Tensor flatten(const Tensor& x, int first) {
  if (x.rank() > 0) first = Op("flatten", x.device()).axis(x, first);
  const int64_t* const joined = x.shape().begin() + (x.rank() > 0 ? first : 0);
  Shape shape(std::span(x.shape().begin(), joined));
  shape.push_back(Shape(std::span(joined, x.shape().end())).numel());
  return reshape(x, shape);
}

Tensor concat(const std::vector<Tensor>& parts, int axis) {
  BERTH_TRACE_OP("concat", concat(parts, axis), parts, axis);
  const Op op({"concat", "ConcatV2"}, parts.empty() ? Tensor() : parts[0]);
  return join(op, part_inputs(op, parts), axis, true);
}

Tensor stack(const std::vector<Tensor>& parts, int axis) {
  BERTH_TRACE_OP("stack", stack(parts, axis), parts, axis);
  const Op op({"stack", "Pack"}, parts.empty() ? Tensor() : parts[0]);
  std::vector<Tensor> inputs = part_inputs(op, parts);
  const Tensor first = inputs[0];
  for (Tensor& part : inputs) {
    op.require(part.shape() == first.shape() && part.dtype() == first.dtype(),
               "got {} and {}, expected one dtype and shape", first, part);
    part = unsqueeze(part, axis);
  }
  return join(op, inputs, axis, false);
}

Tensor pad(const Tensor& x, int axis, int64_t before, int64_t after, float value) {
  BERTH_TRACE_OP("pad", pad(x, axis, before, after, value), x, axis, before, after, value);
  const Op op({"pad", "PadV2"}, x);
  const Tensor input = op.input(x, "x");
  axis = op.axis(x, axis);
  op.require(std::min(before, after) >= 0 && std::max(before, after) <= INT32_MAX,
             "got {} before and {} after, expected 0 to 2^31 - 1", before, after);
  Shape shape = x.shape();
  const int64_t size = std::exchange(shape[axis], shape[axis] + before + after);
  Tensor y = op.output(shape, x.dtype());
  fill(narrow(y, axis, 0, before), value);
  copy(narrow(y, axis, before, size), input);
  fill(narrow(y, axis, before + size, after), value);
  if (Op::records({input})) {
    op.record(y, {input}, [=](const Tensor& dy, Gradients& inputs) { inputs.give(0, narrow(dy, axis, before, size)); });
  }
  return y;
}

Tensor contiguous(const Tensor& x) {
  BERTH_TRACE_OP("contiguous", contiguous(x), x);
  return x.is_contiguous() ? x : reshape(x, x.shape());
}

Tensor cast(const Tensor& x, DType dtype) {
  BERTH_TRACE_OP("cast", cast(x, dtype), x);
  if (x.dtype() == dtype) return x;
  const Op op({"cast", "Cast"}, x);
  const Tensor input = op.input(x, "x");
  Tensor result = op.output(x.shape(), dtype);
  copy(result, input);
  if (is_floating(dtype) && Op::records({input})) {
    op.record(result, {input}, [](const Tensor& dy, Gradients& inputs) { copy(inputs.target(0), dy); });
  }
  return result;
}

Tensor to(const Tensor& x, const Device& device) {
  BERTH_TRACE_OP("to", to(x, device), x);
  return Op("to", device).input(x, "x");
}

}  // namespace berth
