// A U-Net (Ronneberger et al., 2015) with padded convolutions and batch norm. It gives a class to each pixel.
#pragma once

#include <berth/berth.h>

namespace example {

namespace nn = berth::nn;
using berth::Tensor;

// Two 3x3 convolutions, each with batch norm and ReLU.
class DoubleConv : public nn::Sequential {
 public:
  DoubleConv(int64_t in, int64_t out) {
    for (const int64_t channels : {in, out}) {
      append<nn::Conv2d>(channels, out, 3, berth::Conv2dOptions{.padding = 1}, nn::Bias::kNo);
      append<nn::BatchNorm>(out, nn::BatchNorm::Options{berth::Activation::kRelu});
    }
  }
};

class UNet : public berth::Module {
 public:
  // The first level has `width` channels. Each of the `depth` levels below it has twice as many, at half the size.
  UNet(int64_t channels, int64_t classes, int64_t width, int depth)
      : stem_(add<DoubleConv>("stem", channels, width)), head_(add<nn::Conv2d>("head", width, classes, 1)) {
    for (int level = 0; level < depth; ++level, width *= 2) {
      down_.append(width, 2 * width);
      up_.append(2 * width, width, 2, berth::Conv2dOptions{.stride = 2});
      merge_.append(2 * width, width);
    }
  }

  // Images [N, H, W, channels] to logits [N, H, W, classes]. H and W are multiples of 2^depth.
  Tensor operator()(const Tensor& images) const {
    const auto label = enter();
    std::vector<Tensor> skips;
    Tensor x = stem_(images);
    for (const DoubleConv& down : down_) x = down(berth::max_pool2d(skips.emplace_back(x)));
    for (size_t level = skips.size(); level-- > 0; skips.pop_back()) {
      x = merge_[level](berth::concat({skips.back(), up_[level](x)}, -1));
    }
    return head_(x);
  }

 private:
  DoubleConv& stem_;
  nn::List<DoubleConv>& down_ = add<nn::List<DoubleConv>>("down");
  nn::List<nn::ConvTranspose2d>& up_ = add<nn::List<nn::ConvTranspose2d>>("up");
  nn::List<DoubleConv>& merge_ = add<nn::List<DoubleConv>>("merge");
  nn::Conv2d& head_;
};

}  // namespace example
