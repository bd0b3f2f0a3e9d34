// Small networks of users' own ops, and the kernels that they launch on devices with the fused kernels.
#pragma once

#include <gmock/gmock.h>

#include "berth/berth.h"
#include "kernels/shared/fused_conv.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/fused/layers.h"

namespace berth::kernels::cuda {

using Results = std::vector<std::vector<float>>;

// Makes its parameters as its layers are called, with the same values on every device.
class Net {
 public:
  Tensor leaf(const Shape& shape, float low, float high) {
    return leaves.emplace_back(uniform(shape, low, high, random_).set_requires_grad());
  }
  Tensor input(DType dtype, int64_t channels = 16) { return cast(leaf({2, 7, 23, channels}, -1, 1), dtype); }
  Tensor weights(int64_t in, int64_t out, int kernel) {
    const auto reach = static_cast<float>(2 / std::sqrt(in) / kernel);
    return leaf({out, kernel, kernel, in}, -reach, reach);
  }

  Tensor conv(const Tensor& x, int64_t out, int kernel = 3, int stride = 1, bool has_bias = false) {
    const Tensor bias = has_bias ? leaf({out}, -1, 1) : Tensor();
    return conv2d(x, weights(x.size(3), out, kernel), bias, {.stride = stride, .padding = kernel / 2});
  }
  Tensor depthwise(const Tensor& x, int stride) {
    const auto groups = static_cast<int>(x.size(3));
    return conv2d(x, weights(1, groups, 3), {}, {.stride = stride, .padding = 1, .groups = groups});
  }
  Tensor bytes() { return cast(uniform({2, 15, 43, 3}, 0, 255, random_), DType::kUInt8); }
  Tensor norm(const Tensor& x, const BatchNormOptions& options = {.activation = Activation::kSilu}) {
    const Shape channels{x.size(3)};
    const Tensor gamma = leaf(channels, 0.5F, 1.5F);
    const Tensor beta = leaf(channels, -0.5F, 0.5F);
    const ChannelStatistics running{full(channels, 0.1F), full(channels, 0.9F)};
    statistics_.insert(statistics_.end(), {running.mean, running.variance});
    return batch_norm(x, gamma, beta, running, options);
  }
  Tensor block(const Tensor& x, int64_t out, int kernel = 3, const Tensor& into = {}, const Tensor& residual = {}) {
    return norm(conv(x, out, kernel), {.activation = Activation::kSilu, .residual = residual, .into = into});
  }

  void backward(const Tensor& y) { y.backward(cast(uniform(y.shape(), -0.5F, 1, random_), y.dtype())); }

  // The gradients and the running statistics.
  Results results() const {
    Results all;
    for (const Tensor& each : leaves) {
      if (each.grad().defined()) all.push_back(each.grad().to_vector());
    }
    for (const Tensor& each : statistics_) all.push_back(each.to_vector());
    return all;
  }

  std::vector<Tensor> leaves;

 private:
  Random random_{1};
  std::vector<Tensor> statistics_;
};

inline Tensor channels(const Tensor& x, int64_t begin, int64_t end) { return slice(x, 3, begin, end); }

// As in YOLOv8. With a kernel of 5, the libraries run the bottlenecks.
inline Tensor c2f(Net& net, const Tensor& x, bool has_shortcut, int kernel = 3) {
  const Tensor joined = empty({x.size(0), x.size(1), x.size(2), 32}, x.dtype());
  std::vector<Tensor> parts{net.block(x, 16, 1, channels(joined, 0, 16))};
  Tensor latest = channels(parts[0], 8, 16);
  for (const int first : {16, 24}) {
    latest = net.block(net.block(latest, 8, kernel), 8, kernel, channels(joined, first, first + 8),
                       has_shortcut ? latest : Tensor());
    parts.push_back(latest);
  }
  return net.conv(concat(parts, 3), 16, 1);
}

// As in ResNet, with a projection if it is strided. The sum is an op of its own, or the batch norm's option.
inline Tensor basic_block(Net& net, const Tensor& x, int stride, bool adds_itself) {
  const Tensor shortcut = stride == 1 ? x : net.norm(net.conv(x, 16, 3, stride), {});
  const Tensor raw = net.conv(relu(net.norm(net.conv(x, 16, 3, stride), {})), 16);
  return relu(adds_itself ? shortcut + net.norm(raw, {}) : net.norm(raw, {.residual = shortcut}));
}

using Model = std::function<Tensor(Net&, const Tensor&)>;

inline Results train_once(const Device& device, DType dtype, const Model& model) {
  const DeviceScope on(device);
  Net net;
  const Tensor y = model(net, net.input(dtype));
  net.backward(y);
  Results all = net.results();
  all.push_back(y.to_vector());
  return all;
}

// How many times the fused and the separate kernels run.
struct Launches {
  int fused_forward;
  int fused_backward;
  int statistics;
  int apply;
  int sums;
  int data_gradient;

  std::vector<int> all() const { return {fused_forward, fused_backward, statistics, apply, sums, data_gradient}; }
};

inline Launches counted() {
  auto& shared = launches.shared;
  return {launches.fused_forward,
          launches.fused_backward,
          shared["NormFromBatch"],
          shared["NormApply"] + shared["NormSum"],
          shared["NormParameterGradient"] + shared["NormResultGradient"],
          shared["NormDataGradient"]};
}

}  // namespace berth::kernels::cuda
