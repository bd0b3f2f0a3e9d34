#include "berth/core/ops/convolution.h"

#include "berth/core/ops/layout.h"
#include "core/op_trace.h"
#include "core/ops/nn/folding.h"
#include "core/ops/nn/fused_conv.h"
#include "core/ops/nn/images.h"
#include "core/ops/nn/plain_conv.h"
#include "kernels/shared/library_kernels.h"
#include "kernels/tuning.h"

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

Tensor filter_input(const Op& op, const Tensor& weights) {
  Tensor filters = op.input(weights, "the weights");
  op.require(weights.dtype() == DType::kFloat32 && weights.rank() == 4,
             "the weights are {}, expected float32 [K, R, S, C / groups]", weights);
  return filters;
}

// The axis of the convolution whose result has `out` pixels.
kernels::ConvAxis transposed_axis(const Op& op, std::string_view name, int64_t out, int64_t kernel, int stride,
                                  int padding, int dilation, int extra) {
  constexpr int64_t kMost = 1 << 30;
  conv_axis(op, name, kMost, kernel, stride, padding, dilation);
  op.require(extra >= 0 && extra < std::max(stride, dilation),
             "along the {} got an output padding of {}, expected one below the stride {} or the dilation {}", name,
             extra, stride, dilation);
  const int64_t in = (out - 1) * stride - 2 * padding + (kernel - 1) * dilation + extra + 1;
  op.require(out >= 1 && in >= 1 && in <= kMost, "a {} of {} would give one of {}, expected 1 to 2^30 for both", name,
             out, in);
  return conv_axis(op, name, in, kernel, stride, padding, dilation);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weights, const Tensor& bias, const Conv2dOptions& options) {
  BERTH_TRACE_OP("conv2d", conv2d(x, weights, bias, options), x, weights, bias, options.stride, options.padding,
                 options.dilation, options.groups);
  const Op op({"conv2d", "Conv2D"}, x);
  const Tensor images = in_product_dtype(image_input(op, x));
  const Tensor filters = filter_input(op, weights);
  const Shape& in = x.shape();
  const Shape& w = weights.shape();
  op.require(
      options.groups >= 1 && w[0] % options.groups == 0 && w[3] * options.groups == in[3],
      "x has shape {} and the weights {} with {} groups, expected [N, H, W, C] and [K, R, S, C / groups], with K "
      "a multiple of groups",
      in, w, options.groups);
  const Tensor shift = optional_parameter(op, bias, "the bias", {w[0]});
  const kernels::ConvShape shape{
      static_cast<int>(in[0]),
      static_cast<int>(in[3]),
      static_cast<int>(w[0]),
      options.groups,
      conv_axis(op, "height", in[1], w[1], options.stride.height, options.padding.height, options.dilation.height),
      conv_axis(op, "width", in[2], w[2], options.stride.width, options.padding.width, options.dilation.width)};
  require_image_size(op, conv_output_shape(shape));

  const kernels::TrainingScope training(Op::records({images, filters, shift}));
  if (!Op::records({images, filters, shift})) {
    Tensor deferred = convolve_later(shape, images, filters, shift);
    return deferred.defined() ? deferred : convolve(shape, images, filters, shift);
  }

  Origin origin{.work =
                    static_cast<double>(conv_output_shape(shape).numel()) * static_cast<double>(w[1] * w[2] * w[3])};
  const kernels::ConvFusion fusion =
      x.numel() == 0 || w[0] == 0 ? kernels::ConvFusion() : runtime::conv_fusion(op.device(), shape, images.dtype());
  if (const std::shared_ptr<FusedConv> fused = FusedConv::make(shape, fusion, images, filters, shift)) {
    Tensor y = fused->forward(images, filters, shift, origin);
    origin.compute = [fused] { return fused->recompute(); };
    origin.sources = fused->sources();
    op.record(y, {images, filters, shift},
              [fused, kept = set_origin(y, std::move(origin))](const Tensor& gradient, Gradients& inputs) {
                fused->backward(gradient, inputs);
              });
    return y;
  }

  Tensor y = convolve(shape, fusion.packs_slices ? packed_if_unwritten(images) : images, filters, shift);
  const Saved saved_x(images);
  const Saved saved_weights(filters);
  origin.compute = [=, bias = save_optional(shift)] {
    return convolve(shape, saved_x.get(), saved_weights.get(), restore(bias));
  };
  origin.sources = saved_x.sources();
  op.record(y, {images, filters, shift},
            [shape, saved_x, saved_weights, packs = fusion.packs_slices, kept = set_origin(y, std::move(origin))](
                const Tensor& gradient, Gradients& inputs) {
              conv_gradients(shape, saved_x, saved_weights, gradient, inputs, packs);
            });
  return y;
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weights, const Tensor& bias, const Conv2dOptions& options,
                        Size2 output_padding) {
  BERTH_TRACE_OP("conv_transpose2d", conv_transpose2d(x, weights, bias, options, output_padding), x, weights, bias,
                 options.stride, options.padding, options.dilation, options.groups, output_padding);
  const Op op({"conv_transpose2d", "Conv2DBackpropInput"}, x);
  const Tensor given = in_product_dtype(image_input(op, x));
  const Tensor filters = filter_input(op, weights);
  const Shape& in = x.shape();
  const Shape& w = weights.shape();
  op.require(options.groups >= 1 && w[0] % options.groups == 0 && w[0] == in[3] && w[3] <= (1 << 30) / options.groups,
             "x has shape {} and the weights {} with {} groups, expected [N, H, W, K] and [K, R, S, C / groups], with "
             "K a multiple of groups",
             in, w, options.groups);
  const kernels::ConvShape shape{
      static_cast<int>(in[0]),
      static_cast<int>(w[3] * options.groups),
      static_cast<int>(w[0]),
      options.groups,
      transposed_axis(op, "height", in[1], w[1], options.stride.height, options.padding.height, options.dilation.height,
                      output_padding.height),
      transposed_axis(op, "width", in[2], w[2], options.stride.width, options.padding.width, options.dilation.width,
                      output_padding.width)};
  const Tensor shift = optional_parameter(op, bias, "the bias", {shape.in_channels});
  const Shape result{in[0], shape.y.in, shape.x.in, shape.in_channels};
  require_image_size(op, result);
  // An output padding of a stride or more makes room for further windows, which get zeros.
  const auto filled_up = [](const Tensor& from, int axis, int size) {
    return from.shape()[axis] == size ? from : pad(from, axis, 0, size - from.shape()[axis]);
  };
  const Tensor images = filled_up(filled_up(given, 1, shape.y.out), 2, shape.x.out);

  const kernels::TrainingScope training(Op::records({images, filters, shift}));
  Tensor y = op.output(result, images.dtype());
  conv_data_gradient(shape, y, images, filters);
  if (shift.defined()) copy({y, true}, shift);
  if (!Op::records({images, filters, shift})) return y;

  op.record(y, {images, filters, shift},
            [shape, x = Saved(images), weights = Saved(filters)](const Tensor& gradient, Gradients& inputs) {
              const Tensor dy = as_matrix(gradient);
              if (inputs.needed(2)) sum_rows(inputs.packed_target(2), dy);
              if (inputs.needed(1)) conv_weight_gradient(shape, inputs, dy, x.get());
              if (inputs.needed(0)) inputs.give(0, convolve(shape, dy, weights.get(), {}));
            });
  return y;
}

}  // namespace berth
