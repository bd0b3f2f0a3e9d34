#include "tests/kernels/cuda/fused/reference.h"

namespace berth::test {

ConvReference conv_reference(const kernels::ConvShape& shape, const std::vector<float>& x,
                             const std::vector<float>& weights, const std::vector<float>& dy) {
  ConvReference result{std::vector<double>(dy.size()), std::vector<double>(x.size()),
                       std::vector<double>(weights.size())};
  const int taps = shape.y.kernel * shape.x.kernel;
  const int depth = shape.in_channels / shape.groups;
  for (int pixel = 0; pixel < shape.batch * shape.y.out * shape.x.out; ++pixel) {
    for (int tap = 0; tap < taps; ++tap) {
      const int row = pixel / shape.x.out % shape.y.out * shape.y.stride + tap / shape.x.kernel - shape.y.padding;
      const int col = pixel % shape.x.out * shape.x.stride + tap % shape.x.kernel - shape.x.padding;
      if (row < 0 || row >= shape.y.in || col < 0 || col >= shape.x.in) continue;
      const int in = ((pixel / shape.x.out / shape.y.out * shape.y.in + row) * shape.x.in + col) * shape.in_channels;
      for (int k = 0; k < shape.out_channels; ++k) {
        const int out = pixel * shape.out_channels + k;
        const int weight = (k * taps + tap) * depth;
        const int first = in + k / (shape.out_channels / shape.groups) * depth;
        for (int c = 0; c < depth; ++c) {
          result.y[out] += double{x[first + c]} * weights[weight + c];
          result.dx[first + c] += double{dy[out]} * weights[weight + c];
          result.dweights[weight + c] += double{dy[out]} * x[first + c];
        }
      }
    }
  }
  return result;
}

}  // namespace berth::test
