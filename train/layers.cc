#include "berth/train/layers.h"

#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"

namespace berth::nn {
namespace {

Tensor initial(const Shape& shape, int64_t inputs_per_output) {
  const float bound = 1 / std::sqrt(static_cast<float>(std::max<int64_t>(inputs_per_output, 1)));
  return uniform(shape, -bound, bound, weight_random());
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, Bias bias)
    : weight_(add_parameter("weight", Role::kWeight, initial({out_features, in_features}, in_features)).value) {
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_features}, in_features)).value;
}

Tensor Linear::operator()(const Tensor& x) const {
  const auto label = enter();
  const Tensor product = matmul(x, permute(weight_, {1, 0}));
  return bias_.defined() ? product + cast(bias_, x.dtype()) : product;
}

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel, const Conv2dOptions& options, Bias bias)
    : options_(options) {
  if (options.groups < 1 || in_channels % options.groups != 0 || out_channels % options.groups != 0) {
    throw InvalidArgument(fmt::format("Conv2d: got {} groups, expected a divisor of both {} and {} channels",
                                      options.groups, in_channels, out_channels));
  }
  const Shape shape{out_channels, kernel.height, kernel.width, in_channels / options.groups};
  const int64_t inputs = shape[1] * shape[2] * shape[3];
  weight_ = add_parameter("weight", Role::kWeight, initial(shape, inputs), {0, 3, 1, 2}).value;
  if (bias == Bias::kYes) bias_ = add_parameter("bias", Role::kBias, initial({out_channels}, inputs)).value;
}

Tensor Conv2d::operator()(const Tensor& x) const {
  const auto label = enter();
  return conv2d(x, weight_, bias_, options_);
}

BatchNorm::BatchNorm(int64_t channels, const Options& options)
    : options_(options),
      weight_(add_parameter("weight", Role::kNormScale, full({channels}, 1)).value),
      bias_(add_parameter("bias", Role::kBias, zeros({channels})).value),
      mean_(add_parameter("running_mean", Role::kStatistic, zeros({channels}))),
      variance_(add_parameter("running_var", Role::kStatistic, full({channels}, 1))) {}

Tensor BatchNorm::operator()(const Tensor& x, const Tensor& residual, const Tensor& into) const {
  const auto label = enter();
  const ChannelStatistics running = training() ? ChannelStatistics{mean_.pending, variance_.pending}
                                               : ChannelStatistics{mean_.value, variance_.value};
  return batch_norm(x, weight_, bias_, running,
                    {.training = training(),
                     .momentum = options_.momentum,
                     .epsilon = options_.epsilon,
                     .activation = options_.activation,
                     .residual = residual,
                     .staged = {mean_.staged, variance_.staged},
                     .into = into});
}

}  // namespace berth::nn
