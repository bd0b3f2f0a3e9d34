#include "berth/train/recurrent.h"

#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "berth/placement/scope.h"
#include "core/ops/nn/recurrence.h"

namespace berth::nn {
namespace {

std::string_view name_of(bool is_lstm) { return is_lstm ? "Lstm" : "Gru"; }

// [steps, N, 1]: true where a sequence has not ended.
Tensor within(const Tensor& lengths, const Tensor& x) {
  const DeviceScope on(scoped_device().value_or(x.device()));
  return reshape(arange(x.size(1)), {x.size(1), 1, 1}) < unsqueeze(lengths, 1);
}

}  // namespace

RecurrentState RecurrentState::detach() const {
  return {hidden.defined() ? hidden.detach() : hidden, cell.defined() ? cell.detach() : cell};
}

Recurrent::Recurrent(bool is_lstm, int64_t features, int64_t width, const RecurrentOptions& options)
    : is_lstm_(is_lstm),
      directions_(options.bidirectional ? 2 : 1),
      dropout_(add<Dropout>("dropout", options.dropout)) {
  if (features < 1 || width < 1 || options.layers < 1) {
    throw InvalidArgument(fmt::format("{}: got {} features, a width of {} and {} layers, expected at least 1 of each",
                                      name_of(is_lstm), features, width, options.layers));
  }
  const int64_t rows = (is_lstm ? 4 : 3) * width;
  const float bound = 1 / std::sqrt(static_cast<float>(width));
  for (int layer = 0; layer < options.layers; ++layer) {
    for (int direction = 0; direction < directions_; ++direction) {
      const auto make = [&](std::string_view name, Role role, const Shape& shape) {
        return add_parameter(fmt::format("{}_l{}{}", name, layer, direction == 0 ? "" : "_reverse"), role,
                             uniform(shape, -bound, bound, weight_random()))
            .value;
      };
      Weights& own = weights_.emplace_back();
      own.input = make("weight_ih", Role::kWeight, {rows, layer == 0 ? features : directions_ * width});
      own.hidden = make("weight_hh", Role::kWeight, {rows, width});
      if (options.bias == Bias::kNo) continue;
      own.input_bias = make("bias_ih", Role::kBias, {rows});
      own.hidden_bias = make("bias_hh", Role::kBias, {rows});
    }
  }
}

void Recurrent::check(const Tensor& x, const RecurrentState& state, const Tensor& lengths) const {
  const std::string_view name = name_of(is_lstm_);
  const int64_t features = weights_[0].input.size(1);
  if (x.rank() != 3 || x.size(1) == 0 || x.size(2) != features) {
    throw InvalidArgument(fmt::format("{}: got shape {}, expected [N, steps, {}] with at least one step", name,
                                      to_string(x.shape()), features));
  }
  const Shape shape{std::ssize(weights_), x.size(0), weights_[0].hidden.size(1)};
  for (const Tensor& part : {state.hidden, state.cell}) {
    if (!part.defined() || part.shape() == shape) continue;
    throw InvalidArgument(fmt::format("{}: the state has shape {}, expected {} for [layers * directions, N, width]",
                                      name, to_string(part.shape()), to_string(shape)));
  }
  if (lengths.defined() && (lengths.shape() != Shape{x.size(0)} || is_floating(lengths.dtype()))) {
    throw InvalidArgument(fmt::format("{}: the lengths are {} {}, expected an integer for each of {} sequences", name,
                                      to_string(lengths.dtype()), to_string(lengths.shape()), x.size(0)));
  }
}

RecurrentResult Recurrent::operator()(const Tensor& x, const RecurrentState& state, const Tensor& lengths) const {
  const auto label = enter();
  check(x, state, lengths);
  const Tensor ends = lengths.defined() ? cast(lengths, DType::kInt32) : Tensor();
  const Tensor is_within = ends.defined() ? within(ends, x) : Tensor();
  // Inside, time is the first axis. The padding becomes zeros, since a NaN there would reach the weights' gradient.
  Tensor sequence = transpose(x, 0, 1);
  sequence = is_within.defined() ? where(is_within, sequence, 0) : contiguous(sequence);
  std::vector<Tensor> hidden;
  std::vector<Tensor> cells;
  while (hidden.size() < weights_.size()) {
    if (!hidden.empty()) sequence = dropout_(sequence);
    std::vector<Tensor> outputs;
    for (int direction = 0; direction < directions_; ++direction) {
      const Weights& own = weights_[hidden.size()];
      const auto initial = [&](const Tensor& all) { return all.defined() ? select(all, 0, std::ssize(hidden)) : all; };
      const RecurrenceResult result = recur(
          linear(sequence, own.input, own.input_bias),
          {is_lstm_, direction == 1, own.hidden, own.hidden_bias, initial(state.hidden), initial(state.cell), ends});
      outputs.push_back(result.states);
      hidden.push_back(result.hidden);
      cells.push_back(result.cell);
    }
    sequence = directions_ == 1 ? outputs[0] : concat(outputs, -1);
  }
  if (is_within.defined()) sequence = where(is_within, sequence, 0);
  return {transpose(sequence, 0, 1), {stack(hidden), is_lstm_ ? stack(cells) : Tensor()}};
}

}  // namespace berth::nn
