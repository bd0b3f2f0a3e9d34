// How batch norms and convolutions share their kernels, on a back end that has those of kernels/shared/fused_conv.h.
//
// Forward, both defer their writes. A batch norm then runs the convolution before it together with its own statistics,
// and a convolution normalises its input itself, by the `normalized` ranges of that input's recipe. Backward, a
// convolution does the last pass of the gradient of the batch norm after it, and the sums of the one before it.
// A residual's sum, and a ReLU of that, join the batch norm's kernel. A stem reads an image's bytes itself.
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
  // Tell whether x is still as it was.
  std::weak_ptr<Storage> x_storage;
  uint64_t x_version = 0;

  // With a residual, on a back end that fuses: NormSum writes the result, in the forward pass and whenever it is
  // computed again. It takes the residual from `inner`'s input, if that is set.
  bool is_sum = false;
  std::optional<NormalizedChannels> inner;
  Activation outer = Activation::kNone;

  kernels::NormCoefficients coefficients(int64_t first_channel = 0) const {
    return norm_coefficients(table, first_channel);
  }
  // Writes the result's channels from `first_channel` on to `y`, and to `copy`. That and the residual are optional.
  void apply(const Tensor& y, const Tensor& residual, int64_t first_channel = 0, const Tensor& copy = {}) const;
};

// What a batch norm's deferred write offers.
struct PendingBatchNorm : DeferredWrite::Offer {
  std::shared_ptr<const Normalization> norm;
  Tensor residual;
  // In place of `residual`, its distance in elements from the result, whose strides and storage it shares.
  std::optional<int64_t> beside;

  // Undefined if `norm` needs none.
  Tensor residual_of(const Tensor& result) const {
    return beside ? view(result, result.shape(), result.strides(), *beside) : residual;
  }
};

// If `x` is a slice of a batch norm's result that has yet to be written, this writes it, and gives a packed copy from
// the same launch. Otherwise it gives `x`.
Tensor packed_if_unwritten(const Tensor& x);

// What the deferred write that turns an RGB image's bytes into floating values offers.
struct ScaledBytes : DeferredWrite::Offer {
  ScaledBytes(Tensor bytes, kernels::Affine scaling) : bytes(std::move(bytes)), scaling(scaling) {}

  Tensor bytes;
  kernels::Affine scaling;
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
