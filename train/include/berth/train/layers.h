// Layers with PyTorch's tensor names and default initialisation. Each computes in its input's dtype.
#pragma once

#include <optional>

#include "berth/core/ops/batch_norm.h"
#include "berth/core/ops/convolution.h"
#include "berth/train/module.h"

namespace berth::nn {

enum class Bias : bool { kNo, kYes };

class Linear : public Module {
 public:
  Linear(int64_t in_features, int64_t out_features, Bias bias = Bias::kYes);

  // [..., in_features] to [..., out_features]
  Tensor operator()(const Tensor& x) const;
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Tensor weight_;
  Tensor bias_;
};

struct Conv1dOptions {
  int stride = 1;
  int padding = 0;
  int dilation = 1;
  int groups = 1;
};

class Conv1d : public Module {
 public:
  Conv1d(int64_t in_channels, int64_t out_channels, int kernel, const Conv1dOptions& options = {},
         Bias bias = Bias::kYes);

  // Sequences are [N, length, channels].
  Tensor operator()(const Tensor& x) const;
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Conv2dOptions options_;
  Tensor weight_;
  Tensor bias_;
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options = {},
         Bias bias = Bias::kYes);

  // Images are NHWC.
  Tensor operator()(const Tensor& x) const;
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Conv2dOptions options_;
  Tensor weight_;
  Tensor bias_;
};

class ConvTranspose2d : public Module {
 public:
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options = {},
                  Size2 output_padding = 0, Bias bias = Bias::kYes);

  Tensor operator()(const Tensor& x) const;
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  Conv2dOptions options_;
  Size2 output_padding_;
  Tensor weight_;
  Tensor bias_;
};

// Over the last axis. Each call in training mode moves the running statistics.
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

class LayerNorm : public Module {
 public:
  // Over the last axis, or over as many as `shape` has.
  explicit LayerNorm(int64_t width, float epsilon = 1e-5F, Bias bias = Bias::kYes)
      : LayerNorm(Shape{width}, epsilon, bias) {}
  explicit LayerNorm(const Shape& shape, float epsilon = 1e-5F, Bias bias = Bias::kYes);

  Tensor operator()(const Tensor& x) const;

 private:
  float epsilon_;
  Tensor weight_;
  Tensor bias_;
};

// Divides by the root mean square over the last axis, or over as many as `shape` has.
class RmsNorm : public Module {
 public:
  static constexpr float kDefaultEpsilon = 0x1p-23F;  // PyTorch's, for float32.

  explicit RmsNorm(int64_t width, float epsilon = kDefaultEpsilon) : RmsNorm(Shape{width}, epsilon) {}
  explicit RmsNorm(const Shape& shape, float epsilon = kDefaultEpsilon);

  Tensor operator()(const Tensor& x) const;

 private:
  float epsilon_;
  Tensor weight_;
};

// The channels are the last axis.
class GroupNorm : public Module {
 public:
  GroupNorm(int64_t groups, int64_t channels, float epsilon = 1e-5F);

  Tensor operator()(const Tensor& x) const;

 private:
  int64_t groups_;
  float epsilon_;
  Tensor weight_;
  Tensor bias_;
};

// Normalises each channel of each sample of x[N, ..., channels] alone, in training and in evaluation.
class InstanceNorm : public Module {
 public:
  struct Options {
    bool affine = false;  // Learns a scale and a bias for each channel.
    float epsilon = 1e-5F;
  };

  explicit InstanceNorm(int64_t channels) : InstanceNorm(channels, Options()) {}
  InstanceNorm(int64_t channels, const Options& options);

  Tensor operator()(const Tensor& x) const;

 private:
  int64_t channels_;
  float epsilon_;
  Tensor weight_;
  Tensor bias_;
};

class Embedding : public Module {
 public:
  // The row `padding_index` starts as zeros, and gets no gradient.
  Embedding(int64_t count, int64_t width, std::optional<int64_t> padding_index = std::nullopt);

  // Int32 or uint8 indices to float32 [indices..., width].
  Tensor operator()(const Tensor& indices) const;
  // linear(x, weight()) is an output layer that shares it.
  const Tensor& weight() const { return weight_; }

 private:
  std::optional<int64_t> padding_index_;
  Tensor weight_;
};

// Drops in training mode, and other elements at each call. Its seed is drawn as weights are.
class Dropout : public Module {
 public:
  explicit Dropout(float probability = 0.5F);

  Tensor operator()(const Tensor& x) const;
  // Zero outside training mode.
  float probability() const { return training() ? probability_ : 0; }
  const Tensor& random_state() const { return random_state_; }

 private:
  float probability_;
  Tensor random_state_;  // Undefined if nothing is ever dropped.
};

}  // namespace berth::nn

// Initialisers, with PyTorch's names and defaults. Each overwrites a parameter's value, or a view of it, with numbers
// from weight_random(). Weights have Berth's layout, [outputs, ..., inputs], and not that of state_dict().
namespace berth::nn::init {

inline constexpr float kReluGain = 1.41421356F;

enum class Fan : bool { kIn, kOut };

void constant(const Tensor& x, float value);
void uniform(const Tensor& x, float low = 0, float high = 1);
void normal(const Tensor& x, float mean = 0, float deviation = 1);
// Draws again until the value lies in [low, high], which must hold for at least 1% of the draws.
void trunc_normal(const Tensor& x, float mean = 0, float deviation = 1, float low = -2, float high = 2);

// The rest take weights with two or more axes.
void xavier_uniform(const Tensor& x, float gain = 1);
void xavier_normal(const Tensor& x, float gain = 1);
void kaiming_uniform(const Tensor& x, Fan fan = Fan::kIn, float gain = kReluGain);
void kaiming_normal(const Tensor& x, Fan fan = Fan::kIn, float gain = kReluGain);
// Seen as a matrix with a row for each output, it gets orthonormal rows, or columns if those are fewer, times `gain`.
void orthogonal(const Tensor& x, float gain = 1);

}  // namespace berth::nn::init
