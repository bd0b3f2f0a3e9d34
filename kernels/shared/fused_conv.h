// Arguments of convolutions that also do the work of the batch norms before and after them, so that only raw
// convolution results and their gradients reach memory. A back end gets these only for the layers that its
// conv_fusion() accepts.
//
// All matrices and the weights share one dtype. Channel counts and pitches are multiples of kFusedChannels, and
// addresses are multiples of kFusedAlignment bytes. The exception is the input of a stem (ConvFusion::is_stem), which
// is one packed part that is not normalised, and may be bytes.
#pragma once

#include "kernels/shared/library_kernels.h"
#include "kernels/shared/norm/batch_norm.h"

namespace berth::kernels {

inline constexpr int kFusedChannels = 8;
inline constexpr int kFusedAlignment = 16;

// Adjacent channels of a convolution's input. If `norm` has coefficients, the convolution sees what NormApply would
// store for `values`. Otherwise it sees `values` as they are. Padding is zero in both cases.
struct InputPart {
  int channels = 0;
  Matrix values;
  NormCoefficients norm;
  Activation activation = Activation::kNone;

  BERTH_KERNEL bool is_normalized() const { return norm.mean != nullptr; }
};

// The concatenation of the first `count` parts.
struct ConvInput {
  static constexpr int kMaxParts = 4;
  int count = 0;
  InputPart parts[kMaxParts];
  // For bytes, the convolution sees what Affine would store with these.
  float byte_scale = 1;
  float byte_shift = 0;

  BERTH_KERNEL bool has_bytes() const { return parts[0].values.buffer.dtype == DType::kUInt8; }
};

// ConvForward, and then `statistics` if it has rows. Its `x` is `y`. `bias` is optional.
struct FusedConvForward {
  ConvShape shape;
  ConvInput x;
  Buffer weights;
  const float* bias = nullptr;
  Matrix y;
  NormFromBatch statistics;

  BERTH_KERNEL bool has_statistics() const { return statistics.rows > 0; }
  BERTH_KERNEL bool has_sums() const { return has_statistics(); }
};

// ConvDataGradient and ConvWeightGradient. `dx` overlaps no input, and a stem has none.
struct FusedConvBackward {
  ConvShape shape;
  ConvInput x;
  Buffer weights;
  // If `output.x` is present, the gradient of the convolution's result is what NormDataGradient would store for these
  // operands. Otherwise it is `output.dy` as it is.
  NormGradientOperands output;
  Matrix dx;
  bool accumulate_dx = false;
  // The weight gradient is the sum of `part_count` arrays of the weights' size, which are written here.
  float* weight_parts = nullptr;
  // If this has rows, `x` is one normalised part and `dx` completes its gradient. The kernel then multiplies all of
  // `dx` by the activation's derivative before it stores it, and runs `input_norm`, whose `in.dy` is that `dx` and
  // whose activation is none.
  NormParameterGradient input_norm;
  int part_count = 0;  // ConvFusion::weight_parts

  BERTH_KERNEL bool normalizes_output() const { return output.x.buffer.data != nullptr; }
  BERTH_KERNEL bool finishes_input_norm() const { return input_norm.rows > 0; }
  BERTH_KERNEL bool has_sums() const { return finishes_input_norm(); }
};

// y = activation(conv's result) + residual, for weights that do not change. A back end gets this only if its
// packed_weight_floats() is not zero, and then with any channel counts and alignment.
struct InferenceConv {
  ConvForward conv;  // It has a bias.
  Activation activation = Activation::kNone;
  Matrix residual;  // Optional.
  // The kernel first fills this from `conv.weights`, unless it `is_packed`. Only their dtype is then read.
  float* packed = nullptr;
  bool is_packed = false;
};

BERTH_KERNEL_FAMILY(FusedKernels, FusedConvForward, FusedConvBackward, InferenceConv);

}  // namespace berth::kernels
