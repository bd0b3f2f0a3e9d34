// One time step of an LSTM or a GRU, after its matrix products. The gates lie side by side in PyTorch's order, and the
// kernels have a row for each sequence and a column for each hidden unit.
#pragma once

#include "kernels/shared/elementwise/activations.h"
#include "kernels/shared/kernel.h"

namespace berth::kernels {

// What a step keeps for its gradient has this many parts: an LSTM's four gates, or a GRU's two gates, the hidden
// state's term of the candidate, and the candidate.
inline constexpr int kCellParts = 4;

struct CellStep : MapKernel {
  Matrix parts;                      // Forward, it first holds the hidden state's terms of the gates.
  Matrix previous;                   // The hidden state before the step.
  const int32_t* lengths = nullptr;  // Optional. A sequence that has ended only carries its state along.
  int64_t time = 0;

  BERTH_KERNEL bool has_ended(int64_t row) const { return lengths != nullptr && time >= lengths[row]; }

  template <class L>
  BERTH_KERNEL L get(const Matrix& gates, int gate, int64_t row, int64_t col) const {
    return load<L>(gates, row, gate * cols + col);
  }
  template <class L>
  BERTH_KERNEL L put(const Matrix& gates, int gate, int64_t row, int64_t col, L value) const {
    store(gates, row, gate * cols + col, value);
    return value;
  }
};

struct CellForward : CellStep {
  Matrix inputs;  // The input's terms of the gates.
  Matrix hidden;

  template <class L>
  BERTH_KERNEL L both_terms(int gate, int64_t row, int64_t col) const {
    return get<L>(inputs, gate, row, col) + get<L>(parts, gate, row, col);
  }
};

struct LstmCell : CellForward {
  const float* previous_cell = nullptr;
  float* cell = nullptr;  // It may be the previous one.

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const int64_t at = row * cols + col;
    const L before = load<L>(previous_cell, at);
    if (has_ended(row)) {
      store(cell, at, before);
      return store(hidden, row, col, load<L>(previous, row, col));
    }
    const L input = put(parts, 0, row, col, sigmoid(both_terms<L>(0, row, col)));
    const L forget = put(parts, 1, row, col, sigmoid(both_terms<L>(1, row, col)));
    const L candidate = put(parts, 2, row, col, Tanh::value(both_terms<L>(2, row, col)));
    const L output = put(parts, 3, row, col, sigmoid(both_terms<L>(3, row, col)));
    const L after = forget * before + input * candidate;
    store(cell, at, after);
    store(hidden, row, col, output * Tanh::value(after));
  }
};

struct GruCell : CellForward {
  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const L before = load<L>(previous, row, col);
    if (has_ended(row)) return store(hidden, row, col, before);
    const L reset = put(parts, 0, row, col, sigmoid(both_terms<L>(0, row, col)));
    const L update = put(parts, 1, row, col, sigmoid(both_terms<L>(1, row, col)));
    const L candidate = Tanh::value(get<L>(inputs, 2, row, col) + reset * get<L>(parts, 2, row, col));
    put(parts, 3, row, col, candidate);
    store(hidden, row, col, candidate + update * (before - candidate));
  }
};

struct CellBackward : CellStep {
  Matrix d_hidden;
  Matrix d_previous;  // Gets added what does not go through the weights.
  Matrix d_inputs;

  template <class L>
  BERTH_KERNEL void pass_through(int gates, int64_t row, int64_t col) const {
    store(d_previous, row, col, load<L>(d_hidden, row, col), true);
    for (int gate = 0; gate < gates; ++gate) put(d_inputs, gate, row, col, L(0.0F));
  }
};

// Both terms of a gate have the same gradient.
struct LstmCellGradient : CellBackward {
  const float* previous_cell = nullptr;
  const float* cell = nullptr;
  float* d_cell = nullptr;  // Becomes that of the previous cell.

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    if (has_ended(row)) return pass_through<L>(4, row, col);
    const int64_t at = row * cols + col;
    const L one(1.0F);
    const L input = get<L>(parts, 0, row, col);
    const L forget = get<L>(parts, 1, row, col);
    const L candidate = get<L>(parts, 2, row, col);
    const L output = get<L>(parts, 3, row, col);
    const L squashed = Tanh::value(load<L>(cell, at));
    const L dh = load<L>(d_hidden, row, col);
    const L dc = load<L>(d_cell, at) + dh * output * (one - squashed * squashed);
    put(d_inputs, 0, row, col, dc * candidate * input * (one - input));
    put(d_inputs, 1, row, col, dc * load<L>(previous_cell, at) * forget * (one - forget));
    put(d_inputs, 2, row, col, dc * input * (one - candidate * candidate));
    put(d_inputs, 3, row, col, dh * squashed * output * (one - output));
    store(d_cell, at, dc * forget);
  }
};

struct GruCellGradient : CellBackward {
  Matrix d_terms;  // Of the hidden state's terms of the gates.

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    if (has_ended(row)) {
      for (int gate = 0; gate < 3; ++gate) put(d_terms, gate, row, col, L(0.0F));
      return pass_through<L>(3, row, col);
    }
    const L one(1.0F);
    const L reset = get<L>(parts, 0, row, col);
    const L update = get<L>(parts, 1, row, col);
    const L candidate = get<L>(parts, 3, row, col);
    const L dh = load<L>(d_hidden, row, col);
    const L d_candidate = dh * (one - update) * (one - candidate * candidate);
    const L d_reset = d_candidate * get<L>(parts, 2, row, col) * reset * (one - reset);
    const L d_update = dh * (load<L>(previous, row, col) - candidate) * update * (one - update);
    put(d_terms, 0, row, col, put(d_inputs, 0, row, col, d_reset));
    put(d_terms, 1, row, col, put(d_inputs, 1, row, col, d_update));
    put(d_terms, 2, row, col, reset * put(d_inputs, 2, row, col, d_candidate));
    store(d_previous, row, col, dh * update, true);
  }
};

BERTH_KERNEL_FAMILY(RecurrentKernels, LstmCell, GruCell, LstmCellGradient, GruCellGradient);

}  // namespace berth::kernels
