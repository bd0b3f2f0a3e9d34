// Losses, as PyTorch defines them. Predictions have any floating dtype, and results are float32.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

enum class Reduction : uint8_t { kMean, kSum, kNone };

struct CrossEntropyOptions {
  Tensor weights;  // Optional float32 [classes]. A mean over class numbers divides by the sum of their weights.
  int32_t ignore_index = -100;
  float label_smoothing = 0;
  Reduction reduction = Reduction::kMean;
};

// The classes are the last axis of `logits`. `targets` holds integer class numbers in the shape of the other
// axes, or floating probabilities in the logits' own shape. A class out of range is treated as indexing.h says.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options = {});

// In the rest, `targets` has any dtype and exactly the predictions' shape, since broadcasting would hide a mistake.
Tensor mse_loss(const Tensor& x, const Tensor& targets, Reduction reduction = Reduction::kMean);
Tensor l1_loss(const Tensor& x, const Tensor& targets, Reduction reduction = Reduction::kMean);
Tensor smooth_l1_loss(const Tensor& x, const Tensor& targets, Reduction reduction = Reduction::kMean, float beta = 1);
// A probability outside [0, 1] is an InvalidArgument at the next wait for the device.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& targets, Reduction reduction = Reduction::kMean);
// `positive_weights` is optional, and broadcasts to the logits.
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction reduction = Reduction::kMean, const Tensor& positive_weights = {});

struct KlDivOptions {
  // kBatchMean divides the sum by the size of the first axis, which gives the mean divergence of a batch of
  // distributions. kMean, which is PyTorch's default, divides it by the number of elements.
  enum Reduction : uint8_t { kMean, kSum, kNone, kBatchMean };
  Reduction reduction = kMean;
  bool log_target = false;  // Whether the targets are logarithms too.
};

// targets * (log(targets) - log_probabilities), which is zero where the target is.
Tensor kl_div(const Tensor& log_probabilities, const Tensor& targets, const KlDivOptions& options = {});

}  // namespace berth
