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

void require_shuffled_image(const Op& op, const Tensor& x, int factor) {
  op.require(x.rank() == 4, "x has shape {}, expected [N, H, W, C]", x.shape());
  op.require(factor >= 1, "the factor is {}, expected at least 1", factor);
}

}  // namespace

Tensor flip(const Tensor& x, const Axes& axes) {
  BERTH_TRACE_OP("flip", flip(x, axes), x, axes.list);
  const Op op({"flip", "ReverseV2"}, x);
  const Tensor input = op.input(x, "x");
  Shape flipped;
  for (const int64_t listed : axes.list) {
    const int axis = op.axis(x, static_cast<int>(std::clamp<int64_t>(listed, INT32_MIN, INT32_MAX)));
    op.require(std::ranges::count(flipped, axis) == 0, "got axes {}, expected each at most once", axes.list);
    flipped.push_back(axis);
  }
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

Tensor pad(const Tensor& x, int axis, int64_t before, int64_t after, PadMode mode) {
  const Op op("pad", x.device());
  axis = op.axis(x, axis);
  const int64_t size = x.shape()[axis];
  const int64_t limit = size == 0                     ? 0
                        : mode == PadMode::kReplicate ? INT32_MAX
                        : mode == PadMode::kReflect   ? size - 1
                                                      : size;
  op.require(std::min(before, after) >= 0 && std::max(before, after) <= limit,
             "got {} before and {} after, expected 0 to {} for axis {} of shape {}", before, after, limit, axis,
             x.shape());
  const auto border = [&](int64_t count, bool is_first) {
    if (mode == PadMode::kCircular) return is_first ? slice(x, axis, size - count, size) : slice(x, axis, 0, count);
    if (mode == PadMode::kReflect) {
      return flip(is_first ? slice(x, axis, 1, count + 1) : slice(x, axis, size - 1 - count, size - 1), axis);
    }
    Shape shape = x.shape();
    shape[axis] = count;
    return broadcast_to(is_first ? slice(x, axis, 0, 1) : slice(x, axis, size - 1, size), shape);
  };
  std::vector<Tensor> parts;
  if (before > 0) parts.push_back(border(before, true));
  parts.push_back(x);
  if (after > 0) parts.push_back(border(after, false));
  return parts.size() == 1 ? x.clone() : concat(parts, axis);
}

Tensor pixel_shuffle(const Tensor& x, int factor) {
  BERTH_TRACE_OP("pixel_shuffle", pixel_shuffle(x, factor), x, factor);
  const Op op("pixel_shuffle", x.device());
  require_shuffled_image(op, x, factor);
  const Shape& in = x.shape();
  const int64_t area = int64_t{factor} * factor;
  op.require(in[3] % area == 0, "x has shape {}, expected a multiple of {} channels", in, area);
  const Tensor blocks = reshape(x, {in[0], in[1], in[2], in[3] / area, factor, factor});
  return reshape(permute(blocks, {0, 1, 4, 2, 5, 3}).clone(), {in[0], in[1] * factor, in[2] * factor, in[3] / area});
}

Tensor pixel_unshuffle(const Tensor& x, int factor) {
  const Op op("pixel_unshuffle", x.device());
  require_shuffled_image(op, x, factor);
  const Shape& in = x.shape();
  op.require(in[1] % factor == 0 && in[2] % factor == 0, "x has shape {}, expected multiples of {} for H and W", in,
             factor);
  const Tensor blocks = reshape(x, {in[0], in[1] / factor, factor, in[2] / factor, factor, in[3]});
  return reshape(permute(blocks, {0, 1, 3, 5, 2, 4}).clone(),
                 {in[0], in[1] / factor, in[2] / factor, in[3] * factor * factor});
}

}  // namespace berth
