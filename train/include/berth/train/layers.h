// Layers with PyTorch's tensor names and default initialisation. Each computes in its input's dtype.
#pragma once

#include "berth/core/ops/batch_norm.h"
#include "berth/core/ops/convolution.h"
#include "berth/train/module.h"

namespace berth::nn {

enum class Bias : bool { kNo, kYes };

class Linear : public Module {
 public:
  Linear(int64_t in_features, int64_t out_features, Bias bias = Bias::kYes);

  // [N, in_features] to [N, out_features]
  Tensor operator()(const Tensor& x) const;

 private:
  Tensor weight_;
  Tensor bias_;
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options = {},
         Bias bias = Bias::kYes);

  // Images are NHWC.
  Tensor operator()(const Tensor& x) const;
  const Tensor& bias() const { return bias_; }

 private:
  Conv2dOptions options_;
  Tensor weight_;
  Tensor bias_;
};

// Over the last axis. The running statistics change when an optimizer that was given them takes a step. If the layer
// runs twice on one batch, only the second call counts toward them.
class BatchNorm : public Module {
 public:
  struct Options {
    Activation activation = Activation::kNone;
    float momentum = 0.1F;
    float epsilon = 1e-5F;
  };

  explicit BatchNorm(int64_t channels) : BatchNorm(channels, Options()) {}
  BatchNorm(int64_t channels, const Options& options);

  // `residual` and `into` are as in BatchNormOptions.
  Tensor operator()(const Tensor& x, const Tensor& residual = {}, const Tensor& into = {}) const;

 private:
  Options options_;
  Tensor weight_;
  Tensor bias_;
  Parameter mean_;
  Parameter variance_;
};

}  // namespace berth::nn
