// ResNet-18, with the tensor names that torchvision and timm give it.
#pragma once

#include <berth/berth.h>

namespace example {

namespace nn = berth::nn;
using berth::Tensor;

// A block's input, projected if the block changes its shape.
class Shortcut : public nn::Sequential {
 public:
  Shortcut(int64_t in, int64_t out, int stride) {
    if (in == out && stride == 1) return;
    append<nn::Conv2d>(in, out, 1, berth::Conv2dOptions{stride}, nn::Bias::kNo);
    append<nn::BatchNorm>(out);
  }
};

class BasicBlock : public berth::Module {
 public:
  static constexpr int64_t kExpansion = 1;

  BasicBlock(int64_t in, int64_t out, int stride)
      : conv1_(add<nn::Conv2d>("conv1", in, out, 3, berth::Conv2dOptions{stride, 1}, nn::Bias::kNo)),
        bn1_(add<nn::BatchNorm>("bn1", out, nn::BatchNorm::Options{berth::Activation::kRelu})),
        conv2_(add<nn::Conv2d>("conv2", out, out, 3, berth::Conv2dOptions{1, 1}, nn::Bias::kNo)),
        bn2_(add<nn::BatchNorm>("bn2", out)),
        shortcut_(add<Shortcut>("downsample", in, out, stride)) {}

  Tensor operator()(const Tensor& x) const { return berth::relu(bn2_(conv2_(bn1_(conv1_(x))), shortcut_(x))); }

 private:
  nn::Conv2d& conv1_;
  nn::BatchNorm& bn1_;
  nn::Conv2d& conv2_;
  nn::BatchNorm& bn2_;
  Shortcut& shortcut_;
};

// Four stages, with that many blocks each.
template <class Block, int... kDepths>
class ResNet : public berth::Module {
 public:
  ResNet() {
    int64_t in = 64;
    for (const int depth : {kDepths...}) {
      const int64_t width = int64_t{64} << stages_.size();
      nn::Sequential& stage = add<nn::Sequential>("layer" + std::to_string(stages_.size() + 1));
      for (int i = 0; i < depth; ++i, in = width * Block::kExpansion) {
        stage.append<Block>(in, width, i == 0 && !stages_.empty() ? 2 : 1);
      }
      stages_.push_back(&stage);
    }
  }

  // Normalised images [N, H, W, 3] to logits [N, 1000].
  Tensor operator()(const Tensor& images) const {
    Tensor x = berth::max_pool2d(bn1_(conv1_(images)), {.size = 3, .stride = 2, .padding = 1});
    for (const nn::Sequential* stage : stages_) x = (*stage)(x);
    return fc_(berth::mean(x, {1, 2}));
  }

 private:
  nn::Conv2d& conv1_ = add<nn::Conv2d>("conv1", 3, 64, 7, berth::Conv2dOptions{2, 3}, nn::Bias::kNo);
  nn::BatchNorm& bn1_ = add<nn::BatchNorm>("bn1", 64, nn::BatchNorm::Options{berth::Activation::kRelu});
  nn::Linear& fc_ = add<nn::Linear>("fc", 512 * Block::kExpansion, 1000);
  std::vector<const nn::Sequential*> stages_;
};

using ResNet18 = ResNet<BasicBlock, 2, 2, 2, 2>;

}  // namespace example
