#include "core/ops/nn/recurrence.h"

#include "berth/core/ops/layout.h"
#include "core/ops/building_blocks.h"
#include "kernels/shared/recurrent/cells.h"
#include "kernels/tuning.h"

namespace berth {
namespace {

enum Input : size_t { kInputs, kWeights, kBias, kHidden, kCell };

// x[index] of a packed tensor. One with a single entry gives that for every index.
Tensor entry(const Tensor& x, int64_t index) {
  return view(x, {x.size(1), x.size(2)}, {x.size(2), 1}, x.size(0) == 1 ? 0 : index * x.size(1) * x.size(2));
}

// `count` entries from `first` on, as one matrix.
Tensor entries(const Tensor& x, int64_t first, int64_t count) {
  return reshaped(narrow(x, 0, first, count), {count * x.size(1), x.size(2)});
}

// The op has one result. Its first steps + 1 entries are the hidden states in the order of time, with the initial one
// at the end where the pass starts. An LSTM's last cell follows them.
struct Sequence {
  int64_t time(int64_t step) const { return reverse ? steps - 1 - step : step; }
  // The entry of the state before that many steps.
  int64_t state(int64_t step) const { return reverse ? steps - step : step; }

  kernels::CellStep cell_step(const Tensor& states, int64_t step) const {
    return {{states.size(1), states.size(2), kernels::kCellParts},
            matrix(entry(parts, step)),
            matrix(entry(states, state(step))),
            data<int32_t>(lengths),
            time(step)};
  }

  void forward(const Tensor& states, const Tensor& inputs, const Tensor& weights, const Tensor& bias) const {
    const Tensor right = transposed(rounded(weights, states.dtype()));
    for (int64_t step = 0; step < steps; ++step) {
      multiply(narrow(entry(parts, step), 1, 0, cols(inputs)), entry(states, state(step)), right, bias);
      const kernels::CellForward cell{cell_step(states, step), matrix(entry(inputs, time(step))),
                                      matrix(entry(states, state(step + 1)))};
      if (is_lstm) {
        runtime::launch(states.device(),
                        kernels::LstmCell{cell, data(entry(cells, step)), data(entry(cells, step + 1))});
      } else {
        runtime::launch(states.device(), kernels::GruCell{cell});
      }
    }
  }

  // Each entry of `dy` also gathers what comes back from the step after it.
  void backward(const Tensor& states, const Tensor& weights, const Tensor& dy, Gradients& inputs) const {
    const Device& device = dy.device();
    const Tensor right = rounded(weights, dy.dtype());
    const Tensor d_inputs = allocate(device, {steps, dy.size(1), rows(weights)}, dy.dtype(), MemoryUse::kGradients);
    const Tensor d_terms = is_lstm ? d_inputs : allocate_like(d_inputs);
    const Tensor d_cell = is_lstm ? converted(entry(dy, steps + 1), DType::kFloat32) : Tensor();
    for (int64_t step = steps - 1; step >= 0; --step) {
      const Tensor d_previous = entry(dy, state(step));
      const Tensor d_own = entry(d_terms, time(step));
      const kernels::CellBackward cell{cell_step(states, step), matrix(entry(dy, state(step + 1))), matrix(d_previous),
                                       matrix(entry(d_inputs, time(step)))};
      if (is_lstm) {
        runtime::launch(device, kernels::LstmCellGradient{cell, data(entry(cells, step)), data(entry(cells, step + 1)),
                                                          data(d_cell)});
      } else {
        runtime::launch(device, kernels::GruCellGradient{cell, matrix(d_own)});
      }
      if (step > 0 || inputs.needed(kHidden)) multiply({d_previous, true}, d_own, right);
    }
    const Tensor all_terms = entries(d_terms, 0, steps);
    if (inputs.needed(kWeights)) {
      multiply(inputs.matrix_target(kWeights), transposed(all_terms), entries(states, reverse ? 1 : 0, steps));
    }
    if (inputs.needed(kBias)) sum_to(inputs.packed_target(kBias), all_terms);
    if (inputs.needed(kHidden)) copy(inputs.target(kHidden), entry(dy, state(0)));
    if (inputs.needed(kCell)) copy(inputs.target(kCell), d_cell);
    inputs.give(kInputs, d_inputs);
  }

  bool is_lstm;
  bool reverse;
  int64_t steps;
  Tensor lengths;
  // In the order of the steps. Without a gradient, all steps share one entry.
  Tensor parts;
  Tensor cells;  // Float32, from the initial one on.
};

Tensor state_input(const Op& op, const Tensor& x, std::string_view role, const Shape& shape) {
  if (!x.defined()) return x;
  op.require(x.shape() == shape, "{} has shape {}, expected {}", role, x.shape(), shape);
  return op.floating_input(x, role);
}

}  // namespace

RecurrenceResult recur(const Tensor& inputs, const Recurrence& recurrence) {
  const bool is_lstm = recurrence.is_lstm;
  const Op op(is_lstm ? OpName{"lstm", "BlockLSTM"} : OpName{"gru", "GRUBlockCell"}, inputs);
  const Tensor x = op.floating_input(inputs, "the input");
  const int64_t gates = is_lstm ? 4 : 3;
  op.require(x.rank() == 3 && x.size(0) > 0 && cols(x) % gates == 0,
             "the input has shape {}, expected [steps, N, {} * width] with at least one step", x.shape(), gates);
  const int64_t steps = x.size(0);
  const int64_t batch = x.size(1);
  const int64_t width = cols(x) / gates;
  op.require(is_lstm || !recurrence.cell.defined(), "got a cell state, which only an LSTM has");
  const std::vector<Tensor> operands{
      x, op.input(recurrence.weights, "the weight matrix", DType::kFloat32, {cols(x), width}),
      optional_parameter(op, recurrence.bias, "the bias", {cols(x)}),
      state_input(op, recurrence.hidden, "the hidden state", {batch, width}),
      state_input(op, recurrence.cell, "the cell state", {batch, width})};
  const bool records = Op::records(operands);
  const kernels::TrainingScope training(records);

  Sequence sequence{is_lstm, recurrence.reverse, steps};
  if (recurrence.lengths.defined()) {
    // A copy, as the caller may change the lengths before backward().
    sequence.lengths = op.output({batch}, DType::kInt32);
    copy(sequence.lengths, op.input(recurrence.lengths, "the tensor of lengths", DType::kInt32, {batch}));
    check_range(op, sequence.lengths, 0, static_cast<float>(steps),
                "a length is {}, expected 0 to the number of steps");
  }
  sequence.parts = internal_view(op.output({records ? steps : 1, batch, kernels::kCellParts * width}, x.dtype()));
  const Tensor result = op.output({steps + (is_lstm ? 2 : 1), batch, width}, x.dtype());
  const Tensor states = internal_view(result);
  const auto start = [](const Tensor& state, const Tensor& given) {
    given.defined() ? copy(state, given) : clear(state);
  };
  start(entry(states, sequence.state(0)), operands[kHidden]);
  if (is_lstm) {
    sequence.cells = internal_view(op.output({records ? steps + 1 : 1, batch, width}, DType::kFloat32));
    start(entry(sequence.cells, 0), operands[kCell]);
  }
  sequence.forward(states, internal_view(as_packed(x)), operands[kWeights], operands[kBias]);
  if (is_lstm) copy(entry(states, steps + 1), entry(sequence.cells, steps));

  if (records) {
    op.record(
        result, operands,
        [sequence, saved = Saved(result), weights = Saved(operands[kWeights])](const Tensor& dy, Gradients& gradients) {
          sequence.backward(internal_view(saved.get()), weights.get(), internal_view(as_packed(dy)), gradients);
        });
  }
  const int64_t first = recurrence.reverse ? 0 : 1;
  return {slice(result, 0, first, first + steps), select(result, 0, sequence.state(steps)),
          is_lstm ? select(result, 0, steps + 1) : Tensor()};
}

}  // namespace berth
