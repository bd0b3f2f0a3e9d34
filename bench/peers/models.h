// The models that op_timer.cc trains, beyond those of the examples. model_twins.py has PyTorch's.
#pragma once

#include "examples/lstm.h"
#include "examples/resnet18.h"

namespace example {

class Bottleneck : public berth::Module {
 public:
  static constexpr int64_t kExpansion = 4;

  Bottleneck(int64_t in, int64_t width, int stride)
      : conv1_(add<nn::Conv2d>("conv1", in, width, 1, berth::Conv2dOptions(), nn::Bias::kNo)),
        bn1_(add<nn::BatchNorm>("bn1", width, nn::BatchNorm::Options{berth::Activation::kRelu})),
        conv2_(add<nn::Conv2d>("conv2", width, width, 3, berth::Conv2dOptions{stride, 1}, nn::Bias::kNo)),
        bn2_(add<nn::BatchNorm>("bn2", width, nn::BatchNorm::Options{berth::Activation::kRelu})),
        conv3_(add<nn::Conv2d>("conv3", width, kExpansion * width, 1, berth::Conv2dOptions(), nn::Bias::kNo)),
        bn3_(add<nn::BatchNorm>("bn3", kExpansion * width)),
        shortcut_(add<Shortcut>("downsample", in, kExpansion * width, stride)) {}

  Tensor operator()(const Tensor& x) const {
    return berth::relu(bn3_(conv3_(bn2_(conv2_(bn1_(conv1_(x))))), shortcut_(x)));
  }

 private:
  nn::Conv2d& conv1_;
  nn::BatchNorm& bn1_;
  nn::Conv2d& conv2_;
  nn::BatchNorm& bn2_;
  nn::Conv2d& conv3_;
  nn::BatchNorm& bn3_;
  Shortcut& shortcut_;
};

using ResNet50 = ResNet<Bottleneck, 3, 4, 6, 3>;

// ViT-S/16, for images of 224 pixels and 1,000 classes.
class VisionTransformer : public berth::Module {
 public:
  Tensor operator()(const Tensor& images) const {
    const int64_t batch = images.size(0);
    const Tensor patches = berth::reshape(patches_(images), {batch, -1, kWidth});
    Tensor x = berth::concat({berth::broadcast_to(token_.weight(), {batch, 1, kWidth}), patches}, 1);
    x = x + positions_.weight();
    for (const Block& block : blocks_) x = block(x);
    return head_(norm_(berth::select(x, 1, 0)));
  }

 private:
  using Block = nn::TransformerEncoderLayer;
  static constexpr int64_t kWidth = 384;

  nn::Conv2d& patches_ = add<nn::Conv2d>("patches", 3, kWidth, 16, berth::Conv2dOptions{.stride = 16});
  nn::Embedding& token_ = add<nn::Embedding>("token", 1, kWidth);
  nn::Embedding& positions_ = add<nn::Embedding>("positions", 1 + 14 * 14, kWidth);
  nn::List<Block>& blocks_ = add<nn::List<Block>>(
      "blocks", 12, kWidth, 6,
      nn::TransformerOptions{.feedforward = 4 * kWidth, .dropout = 0, .activation = berth::gelu, .norm_first = true});
  nn::LayerNorm& norm_ = add<nn::LayerNorm>("norm", kWidth);
  nn::Linear& head_ = add<nn::Linear>("head", kWidth, 1000);
};

struct StatelessLstm : LstmModel {
  using LstmModel::LstmModel;

  Tensor operator()(const Tensor& bytes) const {
    nn::RecurrentState zeros;
    return LstmModel::operator()(bytes, zeros);
  }
};

// The network of fashion_mnist.cc.
class Classifier : public nn::Sequential {
 public:
  Classifier() {
    for (const auto& [in, out] : {std::pair{1, 16}, {16, 32}}) {
      append<nn::Conv2d>(in, out, 3, berth::Conv2dOptions{.padding = 1}, nn::Bias::kNo);
      append<nn::BatchNorm>(out, nn::BatchNorm::Options{berth::Activation::kRelu});
      append([](const Tensor& x) { return berth::max_pool2d(x); });
    }
    append([](const Tensor& x) { return berth::flatten(x, 1); });
    append<nn::Linear>(1568, 128);
    append(berth::relu);
    append<nn::Dropout>(0.2F);
    append<nn::Linear>(128, 10);
  }
};

}  // namespace example
