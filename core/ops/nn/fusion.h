// How batch norms and convolutions share their kernels, on a back end that has those of kernels/shared/fused_conv.h.
//
// Forward, both defer their writes. A batch norm then runs the convolution before it together with its own statistics,
// and a convolution normalises its input itself, by the `normalized` ranges of that input's recipe. Backward, a
// convolution does the last pass of the gradient of the batch norm after it, and the sums of the one before it.
// Wherever one of these does not apply, the separate kernel runs.
#pragma once

#include "core/ops/building_blocks.h"
#include "core/tensor/deferred_write.h"
#include "kernels/shared/fused_conv.h"

namespace berth {

// The rows of a [4, channels] table.
kernels::NormCoefficients norm_coefficients(const Tensor& table, int64_t first_channel = 0);

// All that batch_norm() keeps.
struct Normalization {
  Saved x;
  Tensor table;  // [4, channels]
  Activation activation = Activation::kNone;
  bool batch_statistics = true;
  // Set if x is a fused convolution's result, whose node takes an unfinished gradient.
  bool follows_fused_conv = false;
  uint64_t node = 0;                      // The sequence of the result's node.
  std::weak_ptr<DeferredWrite> deferred;  // Of the result.

  kernels::NormCoefficients coefficients(int64_t first_channel = 0) const {
    return norm_coefficients(table, first_channel);
  }
  // Writes the result's channels from `first_channel` on to `y`. The residual is optional.
  void apply(const Tensor& y, const Tensor& residual, int64_t first_channel = 0) const;
};

// What is left of a batch norm's gradient once its sums are known: NormDataGradient.
struct UnfinishedGradient {
  std::shared_ptr<const Normalization> norm;
  Tensor x;
  Tensor sums;  // [2, channels]
  // None if the gradient has been multiplied by the activation's derivative already.
  Activation activation = Activation::kNone;

  // It has yet to get its sums.
  UnfinishedGradient(std::shared_ptr<const Normalization> of, Activation left);

  kernels::NormGradientOperands operands(const Tensor& dy) const;
  void finish(const Target& dx, const Tensor& dy) const;
};

// Memory for the gradients of a batch norm's gamma and beta, which are its inputs 1 and 2.
struct NormParameterTargets {
  Target dbeta;
  Target dgamma;

  explicit NormParameterTargets(Gradients inputs) : dbeta(inputs.packed_target(2)), dgamma(inputs.packed_target(1)) {}

  // The kernel that writes them, and the sums of `rest`.
  kernels::NormParameterGradient kernel(const UnfinishedGradient& rest, const Tensor& dy) const;
};

// Whether `x` is a matrix that the fused kernels can read and write in place.
bool is_in_vectors(const Tensor& x);

}  // namespace berth
