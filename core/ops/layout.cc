#include "berth/core/ops/layout.h"

#include <utility>

#include "op.h"

namespace berth {
namespace {

// Whether each part starts where the one before it ends, in one buffer.
bool side_by_side(const std::vector<Tensor>& parts, int axis) {
  const TensorImpl& first = parts[0].impl();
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
  std::vector<std::pair<RecipePtr, int64_t>> recipes;
  Sources sources;
  int depth = 0;
  for (const Tensor& part : parts) {
    const RecipePtr recipe = recipe_of(part);
    if (!recipe) return;
    recipes.emplace_back(recipe, cols(part));
    sources.insert(sources.end(), recipe->sources.begin(), recipe->sources.end());
    depth = std::max(depth, recipe->depth);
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
  set_recipe(result, {write, depth, sources});
}

}  // namespace

Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end) {
  const Op op("slice", x.device());
  axis = op.axis(x, axis);
  op.require(0 <= begin && begin <= end && end <= x.shape()[axis], "[{}, {}) is not a range within axis {} of shape {}",
             begin, end, axis, x.shape());
  Tensor result = narrow(x, axis, begin, end - begin);
  if (!Op::records({x})) return result;

  op.record(result, {x}, [axis, begin](const Tensor& dy, Gradients& inputs) {
    const Target dx = inputs.target(0);
    clear(dx);
    copy({narrow(dx.tensor, axis, begin, dy.shape()[axis]), dx.accumulate}, dy);
  });
  if (const RecipePtr whole = recipe_of(x); whole && axis + 1 == x.rank()) {
    set_recipe(result, {[whole, begin](const Tensor& out, int64_t first) { whole->write(out, begin + first); },
                        whole->depth, whole->sources});
  }
  return result;
}

Tensor permute(const Tensor& x, const Shape& axes) {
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

Tensor reshape(const Tensor& x, Shape shape) {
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
  const auto reshaped = [](const Tensor& from, const Shape& to) {
    return view(as_packed(from), to, packed_strides(to));
  };
  Tensor result = reshaped(x, shape);
  if (Op::records({x})) {
    op.record(result, {x}, [reshaped, original = x.shape()](const Tensor& dy, Gradients& inputs) {
      inputs.give(0, reshaped(dy, original));
    });
  }
  return result;
}

Tensor concat(const std::vector<Tensor>& parts, int axis) {
  const Op op({"concat", "ConcatV2"}, parts.empty() ? Tensor() : parts[0]);
  op.require(!parts.empty(), "got no tensors, expected at least one");
  std::vector<Tensor> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.push_back(op.input(part, "a part"));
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
  const bool in_place = side_by_side(inputs, axis);
  Tensor result = in_place ? view(inputs[0], shape, inputs[0].strides()) : op.output(shape, inputs[0].dtype());
  for (size_t i = 0; !in_place && i < inputs.size(); ++i) copy(piece(result, i), inputs[i]);
  if (!Op::records(inputs)) return result;

  op.record(result, inputs, [piece, count = inputs.size()](const Tensor& dy, Gradients& gradients) {
    for (size_t i = 0; i < count; ++i) gradients.give(i, piece(dy, i));
  });
  if (axis + 1 == shape.rank()) join_recipes(result, inputs);
  return result;
}

Tensor contiguous(const Tensor& x) { return x.is_contiguous() ? x : reshape(x, x.shape()); }

Tensor cast(const Tensor& x, DType dtype) {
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

Tensor to(const Tensor& x, const Device& device) { return Op("to", device).input(x, "x"); }

}  // namespace berth
