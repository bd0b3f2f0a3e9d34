#include "berth/core/ops/spatial.h"

#include "images.h"

namespace berth {
namespace {

kernels::Extent extent(const Shape& shape) { return {static_cast<int>(shape[1]), static_cast<int>(shape[2])}; }

void upsample(const Tensor& y, const Tensor& x, int factor) {
  if (y.numel() == 0) return;
  y.device().launch(kernels::Upsample{
      {rows(y), cols(y)}, extent(x.shape()), extent(y.shape()), factor, matrix(as_matrix(x)), matrix(y)});
}

}  // namespace

Tensor max_pool2d(const Tensor& x, const MaxPoolOptions& options) {
  const Op op({"max_pool2d", "MaxPool"}, x);
  const Tensor images = image_input(op, x);
  const int size = options.size;
  const int stride = options.stride == 0 ? size : options.stride;
  op.require(
      size >= 1 && size <= 16 && stride >= 1 && stride <= 1 << 14 && options.padding >= 0 &&
          options.padding <= size / 2,
      "got size {}, stride {} and padding {}, expected a size of 1 to 16, a stride of 1 to 16384 and padding of at "
      "most half the size",
      size, stride, options.padding);
  Shape shape = x.shape();
  for (const int axis : {1, 2}) {
    op.require(shape[axis] >= 1 && shape[axis] + 2 * options.padding >= size,
               "a window of {} does not fit shape {} with padding {}", size, x.shape(), options.padding);
    shape[axis] = (shape[axis] + 2 * options.padding - size) / stride + 1;
  }
  require_image_size(op, shape);

  const kernels::PoolWindow window{extent(x.shape()), extent(shape), size, stride, options.padding};
  Tensor y = op.output(shape, x.dtype(), options.into, {images});
  const Tensor winner = Op::records({images}) ? op.output(shape, DType::kUInt8) : Tensor();
  if (y.numel() > 0) {
    op.device().launch(
        kernels::MaxPool{{rows(y), cols(y)}, window, matrix(as_matrix(images)), matrix(y), matrix(winner)});
  }
  if (!winner.defined()) return y;

  op.record(y, {images}, [window, winner](const Tensor& dy, Gradients& inputs) {
    const Target dx = inputs.matrix_target(0);
    if (dy.numel() == 0) return;
    dy.device().launch(kernels::MaxPoolGradient{
        {rows(dx.tensor), cols(dy)}, window, matrix(as_matrix(dy)), matrix(winner), matrix(dx.tensor), dx.accumulate});
  });
  return y;
}

Tensor upsample_nearest(const Tensor& x, int factor, const Tensor& into) {
  const Op op({"upsample_nearest", "ResizeNearestNeighbor"}, x);
  const Tensor images = image_input(op, x);
  op.require(factor >= 1, "the factor is {}, expected at least 1", factor);
  const Shape& in = x.shape();
  const Shape shape{in[0], in[1] * factor, in[2] * factor, in[3]};
  require_image_size(op, shape);
  Tensor y = op.output(shape, x.dtype(), into, {images});
  upsample(y, images, factor);
  if (!Op::records({images})) return y;

  op.record(y, {images}, [in, factor](const Tensor& dy, Gradients& inputs) {
    const Target dx = inputs.matrix_target(0);
    if (dy.numel() == 0) return;
    dy.device().launch(kernels::UpsampleGradient{{rows(dx.tensor), cols(dy)},
                                                 extent(in),
                                                 extent(dy.shape()),
                                                 factor,
                                                 matrix(as_matrix(dy)),
                                                 matrix(dx.tensor),
                                                 dx.accumulate});
  });
  if (const RecipePtr source = recipe_of(images)) {
    const auto write = [source, in, factor](const Tensor& out, int64_t first_channel) {
      const Tensor small = allocate(out.device(), {in[0], in[1], in[2], cols(out)}, out.dtype());
      source->write(small, first_channel);
      upsample(out, small, factor);
    };
    set_recipe(y, {write, source->depth + 1, source->sources});
  }
  return y;
}

}  // namespace berth
