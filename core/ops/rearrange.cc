// The ops that put elements in another order, or zero some by their position.
#include "kernels/shared/indexing/rearrange.h"

#include "berth/core/ops/layout.h"
#include "berth/core/ops/spatial.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/integers.h"

namespace berth {
namespace {

// The axes are different, and none is negative.
void copy_flipped(const Target& out, const Tensor& x, const Shape& axes) {
  if (x.numel() == 0) return;
  if (axes == Shape{x.rank() - 1} && x.dtype() != DType::kInt64 && is_matrix(x) && is_matrix(out.tensor)) {
    return runtime::launch(
        x.device(),
        kernels::Mirror{{rows(x), cols(x)}, matrix(as_bits(x)), matrix(as_bits(out.tensor)), out.accumulate});
  }
  // Only a kernel may see negative strides, so anything that must run before `x` is read runs now.
  will_use(x, Need::kAddress);
  const Tensor backward = internal_view(x);
  TensorImpl& impl = backward.impl();
  for (const int64_t axis : axes) {
    int64_t& stride = impl.strides[static_cast<int>(axis)];
    impl.offset += (impl.shape[static_cast<int>(axis)] - 1) * stride;
    stride = -stride;
  }
  copy(out, backward);
}

// `shift` is from zero to the axis's size.
void copy_rolled(const Target& out, const Tensor& x, int axis, int64_t shift) {
  const int64_t rest = x.shape()[axis] - shift;
  copy({narrow(out.tensor, axis, 0, shift), out.accumulate}, narrow(x, axis, rest, shift));
  copy({narrow(out.tensor, axis, shift, rest), out.accumulate}, narrow(x, axis, 0, rest));
}

// `out` is a matrix.
void copy_triangle(const Target& out, const Tensor& x, int64_t diagonal, bool upper) {
  if (x.numel() == 0) return;
  if (x.dtype() == DType::kInt64) {
    const Tensor mask = allocate(x.device(), {x.shape()[-2], cols(x)}, DType::kUInt8);
    const Tensor ones = allocate_like(mask);
    fill(ones, 1);
    copy_triangle(mask, ones, diagonal, upper);
    return compute_integers(out.tensor, {.kind = kernels::IntegerOp::kSelect}, {&mask, &x, &mask});
  }
  runtime::launch(x.device(), kernels::Triangle{{rows(x), cols(x)},
                                                matrix(as_bits(as_matrix(x))),
                                                matrix(as_bits(out.tensor)),
                                                x.shape()[-2],
                                                std::clamp(diagonal, -x.shape()[-2], cols(x)),
                                                upper,
                                                out.accumulate});
}

Tensor triangle(OpName name, const Tensor& input, int64_t diagonal, bool upper) {
  BERTH_TRACE_OP(name.function, triangle(name, input, diagonal, upper), input, diagonal);
  const Op op(name, input);
  const Tensor x = op.input(input, "x");
  op.require(x.rank() >= 2, "x has shape {}, expected [..., rows, columns]", x.shape());
  Tensor y = op.output(x.shape(), x.dtype());
  copy_triangle(y, x, diagonal, upper);
  if (Op::records({x})) {
    op.record(y, {x}, [=](const Tensor& dy, Gradients& inputs) {
      copy_triangle(inputs.matrix_target(0), dy, diagonal, upper);
    });
  }
  return y;
}

// As listed, but none is negative.
Shape distinct_axes(const Op& op, const Tensor& x, const Axes& axes) {
  Shape found;
  for (const int64_t listed : axes.list) {
    const int axis = op.axis(x, static_cast<int>(std::clamp<int64_t>(listed, INT32_MIN, INT32_MAX)));
    op.require(std::ranges::count(found, axis) == 0, "got axes {}, expected each at most once", axes.list);
    found.push_back(axis);
  }
  return found;
}

// The padding of some axes, one after the other, so that each also pads the borders of those before it.
struct Borders {
  Shape axes;
  int64_t before;
  int64_t after;
  PadMode mode;

  // The padded tensor, without the borders of the axes from the `first` on.
  Tensor inside(Tensor padded, int first) const {
    for (int i = first; i < axes.rank(); ++i) {
      const auto axis = static_cast<int>(axes[i]);
      padded = narrow(padded, axis, before, padded.shape()[axis] - before - after);
    }
    return padded;
  }

  // Calls visit(border, its source, axis) for both ends of one of the axes.
  template <class Visit>
  void for_ends(const Tensor& padded, int number, const Visit& visit) const {
    const Tensor part = inside(padded, number + 1);
    const auto axis = static_cast<int>(axes[number]);
    const int64_t end = part.shape()[axis] - after;
    const auto source = [&](int64_t count, int64_t mirrored, int64_t edge, int64_t wrapped) {
      if (mode == PadMode::kReplicate) return narrow(part, axis, edge, 1);
      return narrow(part, axis, mode == PadMode::kReflect ? mirrored : wrapped, count);
    };
    if (before > 0) visit(narrow(part, axis, 0, before), source(before, before + 1, before, end - before), axis);
    if (after > 0) visit(narrow(part, axis, end, after), source(after, end - 1 - after, end - 1, before), axis);
  }

  void fill_from(const Tensor& y, const Tensor& x) const {
    copy(inside(y, 0), x);
    for (int i = 0; i < axes.rank(); ++i) {
      for_ends(y, i, [this](const Tensor& border, const Tensor& source, int axis) {
        mode == PadMode::kReflect ? copy_flipped(border, source, {axis}) : copy(border, source);
      });
    }
  }

  // Adds each border to its source, and gives the inside.
  Tensor folded(const Tensor& dy) const {
    for (int i = axes.rank() - 1; i >= 0; --i) {
      for_ends(dy, i, [this](const Tensor& border, const Tensor& source, int axis) {
        if (mode == PadMode::kReflect) return copy_flipped({source, true}, border, {axis});
        if (border.shape() == source.shape()) return copy({source, true}, border);
        const Tensor total = allocate(border.device(), source.shape(), DType::kFloat32);
        sum_to(total, border);
        copy({source, true}, total);
      });
    }
    return inside(dy, 0);
  }
};

// pixel_shuffle, or its inverse, into new memory.
Tensor shuffled(const Tensor& input, int64_t factor, bool inverse) {
  const Tensor x = as_packed(input);
  const Shape& in = x.shape();
  const int64_t area = factor * factor;
  Tensor y = allocate(x.device(),
                      inverse ? Shape{in[0], in[1] / factor, in[2] / factor, in[3] * area}
                              : Shape{in[0], in[1] * factor, in[2] * factor, in[3] / area},
                      x.dtype());
  if (y.numel() == 0) return y;
  const Tensor& deep = inverse ? y : x;
  const Tensor& wide = inverse ? x : y;
  const Shape& size = deep.shape();
  if (factor == 2 && x.dtype() != DType::kInt64) {
    runtime::launch(x.device(),
                    kernels::ShuffleByTwo{
                        {rows(deep), cols(wide), 4}, buffer(as_bits(deep)), buffer(as_bits(wide)), size[2], inverse});
    return y;
  }
  const Tensor from_deep =
      permuted(reshaped(deep, {size[0], size[1], size[2], cols(wide), factor, factor}), {0, 1, 4, 2, 5, 3});
  const Tensor from_wide = reshaped(wide, from_deep.shape());
  inverse ? copy(from_deep, from_wide) : copy(from_wide, from_deep);
  return y;
}

Tensor shuffle(OpName name, const Tensor& input, int factor, bool inverse) {
  BERTH_TRACE_OP(name.function, shuffle(name, input, factor, inverse), input, factor);
  const Op op(name, input);
  const Tensor x = op.input(input, "x");
  op.require(x.rank() == 4, "x has shape {}, expected [N, H, W, C]", x.shape());
  op.require(factor >= 1, "the factor is {}, expected at least 1", factor);
  const Shape& in = x.shape();
  const int64_t area = int64_t{factor} * factor;
  op.require(inverse || in[3] % area == 0, "x has shape {}, expected a multiple of {} channels", in, area);
  op.require(!inverse || (in[1] % factor == 0 && in[2] % factor == 0),
             "x has shape {}, expected multiples of {} for H and W", in, factor);
  Tensor y = shuffled(x, factor, inverse);
  if (Op::records({x})) {
    op.record(y, {x}, [=](const Tensor& dy, Gradients& inputs) { inputs.give(0, shuffled(dy, factor, !inverse)); });
  }
  return y;
}

}  // namespace

Tensor flip(const Tensor& x, const Axes& axes) {
  BERTH_TRACE_OP("flip", flip(x, axes), x, axes.list);
  const Op op({"flip", "ReverseV2"}, x);
  const Tensor input = op.input(x, "x");
  const Shape flipped = distinct_axes(op, x, axes);
  Tensor y = op.output(x.shape(), x.dtype());
  copy_flipped(y, input, flipped);
  if (Op::records({input})) {
    op.record(y, {input},
              [flipped](const Tensor& dy, Gradients& inputs) { copy_flipped(inputs.target(0), dy, flipped); });
  }
  return y;
}

Tensor roll(const Tensor& x, int64_t shift, int axis) {
  BERTH_TRACE_OP("roll", roll(x, shift, axis), x, shift, axis);
  const Op op({"roll", "Roll"}, x);
  const Tensor input = op.input(x, "x");
  axis = op.axis(x, axis);
  const int64_t size = x.shape()[axis];
  shift = size == 0 ? 0 : (shift % size + size) % size;
  Tensor y = op.output(x.shape(), x.dtype());
  copy_rolled(y, input, axis, shift);
  if (Op::records({input})) {
    op.record(y, {input},
              [=](const Tensor& dy, Gradients& inputs) { copy_rolled(inputs.target(0), dy, axis, size - shift); });
  }
  return y;
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle({"tril", "MatrixBandPart"}, x, diagonal, false); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle({"triu", "MatrixBandPart"}, x, diagonal, true); }

Tensor pad(const Tensor& x, const Axes& axes, int64_t before, int64_t after, PadMode mode) {
  BERTH_TRACE_OP("pad_from_inside", pad(x, axes, before, after, mode), x, mode, before, after, axes.list);
  const Op op({"pad", "MirrorPad"}, x);
  const Tensor input = op.input(x, "x");
  const Borders borders{distinct_axes(op, x, axes), before, after, mode};
  Shape shape = x.shape();
  for (const int64_t axis : borders.axes) {
    int64_t& size = shape[static_cast<int>(axis)];
    const int64_t limit = size == 0                     ? 0
                          : mode == PadMode::kReplicate ? INT32_MAX
                          : mode == PadMode::kReflect   ? size - 1
                                                        : size;
    op.require(std::min(before, after) >= 0 && std::max(before, after) <= limit,
               "got {} before and {} after, expected 0 to {} for axis {} of shape {}", before, after, limit, axis,
               x.shape());
    size += before + after;
  }
  Tensor y = op.output(shape, x.dtype());
  borders.fill_from(y, input);
  if (Op::records({input})) {
    op.record(y, {input}, [borders](const Tensor& dy, Gradients& inputs) { inputs.give(0, borders.folded(dy)); });
  }
  return y;
}

Tensor pixel_shuffle(const Tensor& x, int factor) {
  return shuffle({"pixel_shuffle", "DepthToSpace"}, x, factor, false);
}
Tensor pixel_unshuffle(const Tensor& x, int factor) {
  return shuffle({"pixel_unshuffle", "SpaceToDepth"}, x, factor, true);
}

}  // namespace berth
