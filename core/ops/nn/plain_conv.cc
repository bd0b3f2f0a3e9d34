#include "core/ops/nn/plain_conv.h"

namespace berth {

Shape conv_output_shape(const kernels::ConvShape& shape) {
  return {shape.batch, shape.y.out, shape.x.out, shape.out_channels};
}

void convolve_into(const Tensor& y, const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights,
                   const Tensor& bias) {
  if (x.numel() == 0 || y.numel() == 0) return bias.defined() ? copy(y, bias) : clear(y);
  runtime::launch(x.device(),
                  kernels::ConvForward{shape, matrix(as_matrix(x)), buffer(as_packed(rounded(weights, x.dtype()))),
                                       data(as_packed(bias)), matrix(y)});
}

Tensor convolve(const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  Tensor y = allocate(x.device(), conv_output_shape(shape), x.dtype());
  convolve_into(y, shape, x, weights, bias);
  return y;
}

void conv_weight_gradient(const kernels::ConvShape& shape, Gradients& inputs, const Tensor& x, const Tensor& dy) {
  const Target dw = inputs.packed_target(1);
  if (x.numel() == 0 || dy.numel() == 0) return clear(dw);
  inputs.issue_aside(1, {x, dy}, [&] {
    runtime::launch(dy.device(), kernels::ConvWeightGradient{shape, matrix(as_matrix(x)), matrix(as_matrix(dy)),
                                                             data(dw.tensor), dw.accumulate});
  });
}

void conv_data_gradient(const kernels::ConvShape& shape, const Target& dx, const Tensor& dy, const Tensor& weights) {
  if (dx.tensor.numel() == 0 || dy.numel() == 0) return clear(dx);
  runtime::launch(dy.device(), kernels::ConvDataGradient{shape, matrix(as_matrix(dy)),
                                                         buffer(as_packed(rounded(weights, dy.dtype()))),
                                                         matrix(dx.tensor), dx.accumulate});
}

void conv_gradients(const kernels::ConvShape& shape, const Saved& x, const Saved& weights, const Tensor& gradient,
                    Gradients& inputs, bool packs_slices) {
  const Tensor dy = as_matrix(gradient);
  if (inputs.needed(2)) sum_rows(inputs.packed_target(2), dy);
  // The weights go first, so that a recomputed x is freed before its gradient takes memory.
  if (inputs.needed(1)) conv_weight_gradient(shape, inputs, x.get(), dy);
  if (packs_slices) inputs.make_slice_an_addend(0);
  if (inputs.needed(0)) conv_data_gradient(shape, inputs.matrix_target(0), dy, weights.get());
}

}  // namespace berth
