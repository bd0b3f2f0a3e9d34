// The launches of a convolution's separate kernels.
#pragma once

#include "core/ops/building_blocks.h"
#include "kernels/shared/library_kernels.h"

namespace berth {

Shape conv_output_shape(const kernels::ConvShape& shape);

// `weights` are float32, or have x's dtype. `bias` is optional.
void convolve_into(const Tensor& y, const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights,
                   const Tensor& bias);
Tensor convolve(const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights, const Tensor& bias);

// The weights are input 1.
void conv_weight_gradient(const kernels::ConvShape& shape, Gradients& inputs, const Tensor& x, const Tensor& dy);
// `dx` is a matrix.
void conv_data_gradient(const kernels::ConvShape& shape, const Target& dx, const Tensor& dy, const Tensor& weights);
// All that is needed of the gradients of x, the weights and the bias, which are the inputs. `packs_slices` is
// as in ConvFusion.
void conv_gradients(const kernels::ConvShape& shape, const Saved& x, const Saved& weights, const Tensor& gradient,
                    Gradients& inputs, bool packs_slices);

}  // namespace berth
