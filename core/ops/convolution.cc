#include "berth/core/ops/convolution.h"

#include "images.h"

namespace berth {
namespace {

kernels::ConvAxis conv_axis(const Op& op, std::string_view name, int64_t in, int64_t kernel, int stride, int padding,
                            int dilation) {
  constexpr int kMost = 1 << 14;
  op.require(kernel >= 1 && stride >= 1 && dilation >= 1 && padding >= 0 &&
                 std::max<int64_t>({kernel, stride, dilation, padding}) <= kMost,
             "along the {} got kernel size {}, stride {}, dilation {} and padding {}, expected 1 (0 for padding) to {}",
             name, kernel, stride, dilation, padding, kMost);
  const int64_t reach = (kernel - 1) * dilation + 1;
  op.require(in + 2 * padding >= reach, "the kernel spans {} pixels, but the {} is {} with padding {}", reach, name, in,
             padding);
  const int64_t out = (in + 2 * padding - reach) / stride + 1;
  return {static_cast<int>(in), static_cast<int>(out), static_cast<int>(kernel), stride, padding, dilation};
}

Shape output_shape(const kernels::ConvShape& shape) {
  return {shape.batch, shape.y.out, shape.x.out, shape.out_channels};
}

Tensor convolve(const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  Tensor y = allocate(x.device(), output_shape(shape), x.dtype());
  if (x.numel() == 0 || y.numel() == 0) {
    bias.defined() ? copy(y, bias) : clear(y);
  } else {
    x.device().launch(kernels::ConvForward{shape, matrix(as_matrix(x)), buffer(as_packed(rounded(weights, x.dtype()))),
                                           data(as_packed(bias)), matrix(y)});
  }
  return y;
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weights, const Tensor& bias, const Conv2dOptions& options) {
  const Op op({"conv2d", "Conv2D"}, x);
  const Tensor images = image_input(op, x);
  const Tensor filters = op.input(weights, "the weights");
  const Shape& in = x.shape();
  const Shape& w = weights.shape();
  op.require(weights.dtype() == DType::kFloat32 && w.rank() == 4,
             "the weights are {}, expected float32 [K, R, S, C / groups]", weights);
  op.require(
      options.groups >= 1 && w[0] % options.groups == 0 && w[3] * options.groups == in[3],
      "x has shape {} and the weights {} with {} groups, expected [N, H, W, C] and [K, R, S, C / groups], with K "
      "a multiple of groups",
      in, w, options.groups);
  const Tensor shift = bias.defined() ? op.input(bias, "the bias", DType::kFloat32, {w[0]}) : bias;
  const kernels::ConvShape shape{
      static_cast<int>(in[0]),
      static_cast<int>(in[3]),
      static_cast<int>(w[0]),
      options.groups,
      conv_axis(op, "height", in[1], w[1], options.stride.height, options.padding.height, options.dilation.height),
      conv_axis(op, "width", in[2], w[2], options.stride.width, options.padding.width, options.dilation.width)};
  require_image_size(op, output_shape(shape));

  Tensor y = convolve(shape, images, filters, shift);
  if (!Op::records({images, filters, shift})) return y;

  const Saved saved_x(images);
  const Saved saved_weights(filters);
  const auto again = [=, bias = shift.defined() ? std::optional(Saved(shift)) : std::nullopt] {
    return convolve(shape, saved_x.get(), saved_weights.get(), bias ? bias->get() : Tensor());
  };
  const double work = static_cast<double>(y.numel()) * static_cast<double>(w[1] * w[2] * w[3]);
  op.record(y, {images, filters, shift},
            [shape, empty = x.numel() == 0 || y.numel() == 0, x = saved_x, weights = saved_weights,
             origin = set_origin(y, {again, saved_x.sources(), work})](const Tensor& gradient, Gradients& inputs) {
              const Tensor dy = as_matrix(gradient);
              if (inputs.needed(2)) sum_rows(inputs.packed_target(2), dy);
              // The weights go first, so that a recomputed x is freed before its gradient takes memory.
              if (const Target dw = inputs.packed_target(1); dw.tensor.defined()) {
                empty ? clear(dw)
                      : dy.device().launch(kernels::ConvWeightGradient{shape, matrix(as_matrix(x.get())), matrix(dy),
                                                                       data(dw.tensor), dw.accumulate});
              }
              if (const Target dx = inputs.matrix_target(0); dx.tensor.defined()) {
                empty ? clear(dx)
                      : dy.device().launch(kernels::ConvDataGradient{
                            shape, matrix(dy), buffer(as_packed(rounded(weights.get(), dy.dtype()))), matrix(dx.tensor),
                            dx.accumulate});
              }
            });
  return y;
}

}  // namespace berth
