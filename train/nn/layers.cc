#include "berth/train/layers.h"

#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/dropout.h"
#include "berth/core/ops/indexing.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "berth/core/ops/normalization.h"
#include "core/autograd/autograd.h"

namespace berth::nn {
namespace {

Tensor initial(const Shape& shape, int64_t inputs_per_output) {
  const float bound = 1 / std::sqrt(static_cast<float>(std::max<int64_t>(inputs_per_output, 1)));
  return uniform(shape, -bound, bound, weight_random());
}

// [outer, R, S, inner / groups], which is PyTorch's layout but for the place of the last axis.
Shape filter_shape(std::string_view layer, int64_t outer, int64_t inner, Size2 kernel, int groups) {
  if (groups < 1 || outer % groups != 0 || inner % groups != 0) {
    throw InvalidArgument(
        fmt::format("{}: got {} groups, expected a divisor of both {} and {} channels", layer, groups, inner, outer));
  }
  return {outer, kernel.height, kernel.width, inner / groups};
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, Bias bias)
    : weight_(add_parameter("weight", Role::kWeight, initial({out_features, in_features}, in_features)).value) {
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_features}, in_features)).value;
}

Tensor Linear::operator()(const Tensor& x) const {
  const auto label = enter();
  return linear(x, weight_, bias_);
}

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int kernel, const Conv1dOptions& options, Bias bias)
    : options_{{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups} {
  const int64_t channels = filter_shape("Conv1d", out_channels, in_channels, kernel, options.groups)[3];
  const int64_t inputs = kernel * channels;
  weight_ = add_parameter("weight", Role::kWeight, initial({out_channels, kernel, channels}, inputs), {0, 2, 1}).value;
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_channels}, inputs)).value;
}

Tensor Conv1d::operator()(const Tensor& x) const {
  const auto label = enter();
  if (const int64_t channels = weight_.size(2) * options_.groups; x.rank() != 3 || x.size(2) != channels) {
    throw InvalidArgument(
        fmt::format("Conv1d: got shape {}, expected [N, length, {}]", to_string(x.shape()), channels));
  }
  return squeeze(conv2d(unsqueeze(x, 1), unsqueeze(weight_, 1), bias_, options_), 1);
}

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options, Bias bias)
    : options_(options) {
  const Shape shape = filter_shape("Conv2d", out_channels, in_channels, kernel, options.groups);
  const int64_t inputs = shape[1] * shape[2] * shape[3];
  weight_ = add_parameter("weight", Role::kWeight, initial(shape, inputs), {0, 3, 1, 2}).value;
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_channels}, inputs)).value;
}

Tensor Conv2d::operator()(const Tensor& x) const {
  const auto label = enter();
  return conv2d(x, weight_, bias_, options_);
}

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options,
                                 Size2 output_padding, Bias bias)
    : options_(options), output_padding_(output_padding) {
  const Shape shape = filter_shape("ConvTranspose2d", in_channels, out_channels, kernel, options.groups);
  const int64_t fan = shape[1] * shape[2] * shape[3];
  weight_ = add_parameter("weight", Role::kWeight, initial(shape, fan), {0, 3, 1, 2}).value;
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_channels}, fan)).value;
}

Tensor ConvTranspose2d::operator()(const Tensor& x) const {
  const auto label = enter();
  return conv_transpose2d(x, weight_, bias_, options_, output_padding_);
}

BatchNorm::BatchNorm(int64_t channels, const Options& options)
    : options_(options),
      weight_(add_parameter("weight", Role::kNormScale, full({channels}, 1)).value),
      bias_(add_parameter("bias", Role::kBias, zeros({channels})).value),
      mean_(add_parameter("running_mean", Role::kStatistic, zeros({channels}))),
      variance_(add_parameter("running_var", Role::kStatistic, full({channels}, 1))) {}

Tensor BatchNorm::operator()(const Tensor& x, const Tensor& residual, const Tensor& into) const {
  const auto label = enter();
  // A pass without gradients is no part of a step, so no step undoes it.
  const ChannelStatistics backup =
      grad_enabled() ? ChannelStatistics{mean_.backup, variance_.backup} : ChannelStatistics();
  return batch_norm(x, weight_, bias_, {mean_.value, variance_.value},
                    {.training = training(),
                     .momentum = options_.momentum,
                     .epsilon = options_.epsilon,
                     .activation = options_.activation,
                     .residual = residual,
                     .backup = backup,
                     .into = into});
}

LayerNorm::LayerNorm(const Shape& shape, float epsilon, Bias bias)
    : epsilon_(epsilon), weight_(add_parameter("weight", Role::kNormScale, ones(shape)).value) {
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, zeros(shape)).value;
}

Tensor LayerNorm::operator()(const Tensor& x) const {
  const auto label = enter();
  return layer_norm(x, weight_, bias_, epsilon_);
}

RmsNorm::RmsNorm(const Shape& shape, float epsilon)
    : epsilon_(epsilon), weight_(add_parameter("weight", Role::kNormScale, ones(shape)).value) {}

Tensor RmsNorm::operator()(const Tensor& x) const {
  const auto label = enter();
  return rms_norm(x, weight_, epsilon_);
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, float epsilon)
    : groups_(groups),
      epsilon_(epsilon),
      weight_(add_parameter("weight", Role::kNormScale, ones({channels})).value),
      bias_(add_parameter("bias", Role::kBias, zeros({channels})).value) {
  if (groups < 1 || channels % groups != 0) {
    throw InvalidArgument(fmt::format("GroupNorm: got {} groups, expected a divisor of {} channels", groups, channels));
  }
}

Tensor GroupNorm::operator()(const Tensor& x) const {
  const auto label = enter();
  return group_norm(x, groups_, weight_, bias_, epsilon_);
}

InstanceNorm::InstanceNorm(int64_t channels, const Options& options) : channels_(channels), epsilon_(options.epsilon) {
  if (!options.affine) return;
  weight_ = add_parameter("weight", Role::kNormScale, ones({channels})).value;
  bias_ = add_parameter("bias", Role::kBias, zeros({channels})).value;
}

Tensor InstanceNorm::operator()(const Tensor& x) const {
  const auto label = enter();
  if (x.rank() < 3 || x.size(-1) != channels_) {
    throw InvalidArgument(fmt::format("InstanceNorm: got shape {}, expected [N, ..., {}] with at least three axes",
                                      to_string(x.shape()), channels_));
  }
  return group_norm(x, channels_, weight_, bias_, epsilon_);
}

Embedding::Embedding(int64_t count, int64_t width, std::optional<int64_t> padding_index)
    : padding_index_(padding_index),
      weight_(add_parameter("weight", Role::kWeight, normal({count, width}, 0, 1, weight_random())).value) {
  if (padding_index) select(weight_.detach(), 0, *padding_index).fill(0);
}

Tensor Embedding::operator()(const Tensor& indices) const {
  const auto label = enter();
  return embedding(indices, weight_, padding_index_);
}

Dropout::Dropout(float probability) : probability_(probability) {
  if (!(probability >= 0 && probability <= 1)) {
    throw InvalidArgument(fmt::format("Dropout: the probability is {}, expected 0 to 1", probability));
  }
  if (probability == 0) return;
  const Tensor state = make_random_state(weight_random().below(INT64_MAX));
  random_state_ = add_parameter("random_state", Role::kRandomState, state).value;
}

Tensor Dropout::operator()(const Tensor& x) const {
  const auto label = enter();
  return probability() > 0 ? dropout(x, probability_, random_state_) : x;
}

}  // namespace berth::nn
