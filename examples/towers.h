// TensorFlow's towers: one copy of the weights, and a forward pass for each device, on its share of the batch.
#pragma once

#include <berth/berth.h>

namespace example {

// Tells which of four quadrants a point [N, 2] lies in.
struct QuadrantModel : berth::nn::Sequential {
  explicit QuadrantModel(int64_t width) {
    append<berth::nn::Linear>(2, width, berth::nn::Bias::kNo);
    append<berth::nn::BatchNorm>(width, berth::nn::BatchNorm::Options{berth::Activation::kRelu});
    append<berth::nn::Linear>(width, 4);
  }
};

// The mean of the towers' losses. Each op copies the weights that it needs to its tower, and backward() adds the
// towers' gradients where the weights are. The devices divide the batch evenly.
inline berth::Tensor towers_loss(const QuadrantModel& model, const std::vector<berth::Device>& devices,
                                 const berth::Tensor& points, const berth::Tensor& classes) {
  const int64_t share = points.size(0) / std::ssize(devices);
  std::vector<berth::Tensor> losses;
  for (const berth::Device& device : devices) {
    const berth::DeviceScope tower(device);
    const int64_t first = share * std::ssize(losses);
    losses.push_back(berth::cross_entropy(model(berth::slice(points, 0, first, first + share)),
                                          berth::slice(classes, 0, first, first + share)));
  }
  return berth::mean(berth::stack(losses));
}

}  // namespace example
