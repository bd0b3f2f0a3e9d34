// One layer of an LSTM or a GRU. The inputs are the gates' input terms, the weights, the bias, the hidden state, the
// lengths and the cell. The result stacks each step's state, the last hidden state and an LSTM's last cell.
#include "berth/core/ops/layout.h"
#include "core/ops/nn/recurrence.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

constexpr int64_t kSteps = 3;
constexpr int64_t kBatch = 3;

Tensor stacked(const Operands& x, bool is_lstm, bool reverse) {
  const auto [states, hidden, cell] =
      recur(x[0], {is_lstm, reverse, x[1], x[2], x[3], is_lstm ? x[5] : Tensor(), x[4]});
  std::vector<Tensor> parts{states, unsqueeze(hidden, 0)};
  if (is_lstm) parts.push_back(unsqueeze(cell, 0));
  return concat(parts, 0);
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

Array stacked(const Point& x, bool is_lstm, bool reverse) {
  const int64_t rows = x[1].shape[0];
  const int64_t width = x[1].shape[1];
  Array result({kSteps + (is_lstm ? 2 : 1), kBatch, width});
  Array hidden = x[3];
  Array cell = x[is_lstm ? 5 : 3];
  const auto keep = [&](int64_t entry, const Array& state) {
    std::ranges::copy(state.values, result.values.begin() + entry * state.size());
  };
  for (int64_t step = 0; step < kSteps; ++step) {
    const int64_t time = reverse ? kSteps - 1 - step : step;
    for (int64_t n = 0; n < kBatch; ++n) {
      if (static_cast<double>(time) >= x[4][n]) continue;
      const double* given = x[0].values.data() + (time * kBatch + n) * rows;
      const double* weights = x[1].values.data();
      double* h = &hidden[n * width];
      std::vector<double> own = x[2].values;
      for (double& term : own) {
        for (int64_t j = 0; j < width; ++j) term += *weights++ * h[j];
      }
      for (int64_t j = 0; j < width; ++j) {
        const auto gate = [&](int k) { return given[k * width + j] + own[k * width + j]; };
        if (is_lstm) {
          double& c = cell[n * width + j];
          c = logistic(gate(1)) * c + logistic(gate(0)) * std::tanh(gate(2));
          h[j] = logistic(gate(3)) * std::tanh(c);
        } else {
          const double candidate = std::tanh(given[2 * width + j] + logistic(gate(0)) * own[2 * width + j]);
          h[j] = std::lerp(candidate, h[j], logistic(gate(1)));
        }
      }
    }
    keep(time, hidden);
  }
  keep(kSteps, hidden);
  if (is_lstm) keep(kSteps + 1, cell);
  return result;
}

Row recurrence(const std::string& name, bool is_lstm, bool reverse, int64_t width) {
  const int64_t rows = (is_lstm ? 4 : 3) * width;
  std::vector<Input> inputs{in({kSteps, kBatch, rows}), parameter({rows, width}, -0.3, 0.3), parameter({rows}),
                            in({kBatch, width}), fixed({kBatch}, 0, kSteps, DType::kInt32)};
  inputs.back().values = {3, 2, 0};
  if (is_lstm) inputs.push_back(in({kBatch, width}));
  return {name, inputs, CALL(stacked(x, is_lstm, reverse)), MATH(stacked(x, is_lstm, reverse)), {.depth = kSteps}};
}

}  // namespace

std::vector<Row> recurrence_rows() {
  return {recurrence("lstm", true, false, 19), recurrence("lstm, reverse", true, true, 8),
          recurrence("gru", false, false, 8), recurrence("gru, reverse", false, true, 19)};
}

}  // namespace berth::test
