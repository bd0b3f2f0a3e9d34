// The part of an LSTM or a GRU that has to go step by step. nn::Lstm and nn::Gru are built on it.
#pragma once

#include "berth/core/tensor.h"

namespace berth {

// One layer in one direction. An LSTM has four gates, and a GRU three.
struct Recurrence {
  bool is_lstm = true;
  bool reverse = false;
  Tensor weights;  // Float32 [gates * width, width], for the hidden state.
  // The rest is optional.
  Tensor bias;     // Float32 [gates * width].
  Tensor hidden;   // [N, width] of any floating dtype, and by default zeros.
  Tensor cell;     // Likewise, for an LSTM.
  Tensor lengths;  // Int32 [N]. From its length on, a sequence keeps its state.
};

struct RecurrenceResult {
  Tensor states;  // [steps, N, width]: the hidden state after each step.
  Tensor hidden;
  Tensor cell;  // Undefined for a GRU.
};

// `inputs` holds the input's terms of the gates, as [steps, N, gates * width], and gives the results their dtype. Each
// step is one product and one kernel, forward and backward, and the whole is one node for autograd.
RecurrenceResult recur(const Tensor& inputs, const Recurrence& recurrence);

}  // namespace berth
