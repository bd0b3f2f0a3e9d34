// Recurrent layers with PyTorch's tensor names and initialisation. Sequences are [N, steps, features], as with
// batch_first.
//
//   auto [outputs, state] = lstm(x);
//   auto [more_outputs, later_state] = lstm(more, state.detach());
#pragma once

#include "berth/train/layers.h"

namespace berth::nn {

struct RecurrentOptions {
  int layers = 1;
  bool bidirectional = false;
  float dropout = 0;  // Between the layers, in training mode.
  Bias bias = Bias::kYes;
};

// Each is [layers * directions, N, width]. As an argument, an undefined one is zeros.
struct RecurrentState {
  // For truncated backpropagation through time.
  RecurrentState detach() const;

  Tensor hidden;
  Tensor cell;  // Only an LSTM has one.
};

struct RecurrentResult {
  Tensor outputs;  // [N, steps, directions * width]: the last layer's hidden state at each step.
  RecurrentState state;
};

class Recurrent : public Module {
 public:
  // `lengths` is optional, with an integer for each sequence, and does the job of PyTorch's packed sequences. The steps
  // from a sequence's length on change no state, in either direction, and give zeros.
  RecurrentResult operator()(const Tensor& x, const RecurrentState& state = {}, const Tensor& lengths = {}) const;

 protected:
  Recurrent(bool is_lstm, int64_t features, int64_t width, const RecurrentOptions& options);

 private:
  struct Weights {
    Tensor input;
    Tensor hidden;
    Tensor input_bias;
    Tensor hidden_bias;
  };

  void check(const Tensor& x, const RecurrentState& state, const Tensor& lengths) const;

  bool is_lstm_;
  int directions_;
  std::vector<Weights> weights_;  // For each layer, for each direction.
  Dropout& dropout_;
};

class Lstm : public Recurrent {
 public:
  Lstm(int64_t features, int64_t width, const RecurrentOptions& options = {})
      : Recurrent(/*is_lstm=*/true, features, width, options) {}
};

class Gru : public Recurrent {
 public:
  Gru(int64_t features, int64_t width, const RecurrentOptions& options = {})
      : Recurrent(/*is_lstm=*/false, features, width, options) {}
};

}  // namespace berth::nn
