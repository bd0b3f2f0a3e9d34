#pragma once

#include <memory>

#include "berth/core/tensor.h"
#include "berth/kernels/options.h"

namespace berth {

// A float32 value for each channel.
struct ChannelStatistics {
  Tensor mean;
  Tensor variance;
};

struct BatchNormOptions {
  // Normalise by the batch's own statistics, not the running ones.
  bool training = true;
  float momentum = 0.1F;
  float epsilon = 1e-5F;
  Activation activation = Activation::kNone;
  // Added after the activation. It has x's shape and dtype.
  Tensor residual;
  // Optional, for undoing a training pass. Each element that holds kNoBackup gets the running statistic's old value.
  ChannelStatistics backup;
  // Memory for the result, such as a channel slice of the buffer that concat() will return.
  Tensor into;
};

// activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta) + residual, over the last axis. In training it
// moves `running` in place, on whichever device that is. Only `x` is kept for backward(): ops that need the result
// recompute it.
Tensor batch_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const ChannelStatistics& running,
                  const BatchNormOptions& options = {});

// Convolutions' weights, kept ready for inference: with the next batch norm folded in, and packed for the device. The
// model's own tensors stay as they are, and a layer is folded again after they change. Thread-safe.
class FoldedWeights {
 public:
  class Cache;

  FoldedWeights();

  // While one lives, this thread's conv2d() calls that need no gradient use those weights. A batch_norm() of such a
  // result by the running statistics is then part of the convolution. Results change only in their rounding.
  class Scope {
   public:
    explicit Scope(const FoldedWeights& weights);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    std::shared_ptr<Cache> outer_;
  };

 private:
  std::shared_ptr<Cache> cache_;
};

}  // namespace berth
