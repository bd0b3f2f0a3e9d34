// A language model over bytes, with two LSTM layers.
#pragma once

#include <berth/berth.h>

namespace example {

class LstmModel : public berth::Module {
 public:
  explicit LstmModel(int64_t width)
      : tokens_(add<berth::nn::Embedding>("tokens", 256, width)),
        lstm_(add<berth::nn::Lstm>("lstm", width, width, berth::nn::RecurrentOptions{.layers = 2})),
        head_(add<berth::nn::Linear>("head", width, 256)) {}

  // Bytes [N, length] to the logits of the byte after each. It goes on from `state`, and moves that past the bytes.
  berth::Tensor operator()(const berth::Tensor& bytes, berth::nn::RecurrentState& state) const {
    const auto label = enter();
    const berth::nn::RecurrentResult result = lstm_(tokens_(bytes), state);
    state = result.state;
    return head_(result.outputs);
  }

 private:
  berth::nn::Embedding& tokens_;
  berth::nn::Lstm& lstm_;
  berth::nn::Linear& head_;
};

}  // namespace example
