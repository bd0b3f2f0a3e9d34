#include "tests/core/ops/layer_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace berth::test::math {
namespace {

Array multiply(const Array& a, const Array& b) { return zip(a, b, std::multiplies()); }

Shape without_last(const Shape& shape, int axes) { return Shape(std::span(shape.begin(), shape.end() - axes)); }

Shape followed_by(Shape shape, std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) shape.push_back(size);
  return shape;
}

// Gives each output along the height, and then along the width, function(line, side, output).
Array separable(Array x, Size2 size, const std::function<double(const Line&, int Size2::*, int)>& function) {
  for (int Size2::*side : {&Size2::height, &Size2::width}) {
    x = along(x, side == &Size2::height ? 1 : 2, size.*side, [&](const Line& line) {
      Line result;
      for (int output = 0; output < size.*side; ++output) result.push_back(function(line, side, output));
      return result;
    });
  }
  return x;
}

Line clipped(const Line& line, int64_t first, int64_t end) {
  return {line.begin() + std::max<int64_t>(first, 0), line.begin() + std::min<int64_t>(end, std::ssize(line))};
}

// Calls function(the window's part of the line, its length with padding).
template <class Options>
Array pool(const Array& x, const Options& options, const std::function<double(const Line&, int64_t)>& function) {
  const auto start = [&](int Size2::*side, int output) {
    return output * (options.stride.*side == 0 ? options.size.*side : options.stride.*side) - options.padding.*side;
  };
  const auto windows = [&](int Size2::*side, int64_t in) {
    const auto spare = [&](int output) {
      return in + options.padding.*side - start(side, output) - options.size.*side;
    };
    int count = 0;
    while (spare(count) >= 0) ++count;
    return count + (options.ceil_mode && spare(count - 1) > 0 && start(side, count) < in ? 1 : 0);
  };
  return separable(x, {windows(&Size2::height, x.shape[1]), windows(&Size2::width, x.shape[2])},
                   [&](const Line& line, int Size2::*side, int output) {
                     const int first = start(side, output);
                     const int64_t end =
                         std::min<int64_t>(first + options.size.*side, std::ssize(line) + options.padding.*side);
                     return function(clipped(line, first, end), end - first);
                   });
}

}  // namespace

Array along(const Array& x, int axis, int64_t size, const std::function<Line(const Line&)>& function) {
  Shape shape = x.shape;
  shape[axis] = size;
  Array result(shape);
  shape[axis] = 1;
  const Shape from_strides = packed_strides(x.shape);
  const Shape to_strides = packed_strides(result.shape);
  const std::vector<int64_t> from = positions(shape, from_strides);
  const std::vector<int64_t> to = positions(shape, to_strides);
  Line line(x.shape[axis]);
  for (size_t i = 0; i < from.size(); ++i) {
    for (int64_t j = 0; j < x.shape[axis]; ++j) line[j] = x[from[i] + j * from_strides[axis]];
    const Line made = function(line);
    for (int64_t j = 0; j < size; ++j) result[to[i] + j * to_strides[axis]] = made[j];
  }
  return result;
}

Array fold(const Array& x, const Shape& axes, bool keep_axes, const std::function<double(const Line&)>& function) {
  Shape order;
  Shape shape;
  int64_t count = 1;
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    const bool folded = std::count(axes.begin(), axes.end(), axis) > 0;
    if (!folded) order.push_back(axis);
    if (!folded || keep_axes) shape.push_back(folded ? 1 : x.shape[axis]);
    if (folded) count *= x.shape[axis];
  }
  for (const int64_t axis : axes) order.push_back(axis);
  const Array lines = reshape(permute(x, order), {shape.numel(), count});
  return reshape(along(lines, 1, 1, [&](const Line& line) { return Line{function(line)}; }), shape);
}

double total(const Line& line) { return static_cast<double>(std::accumulate(line.begin(), line.end(), 0.0L)); }

double average(const Line& line) { return total(line) / static_cast<double>(line.size()); }

double variance(const Line& line, int correction) {
  const double mean = average(line);
  Line squares;
  for (const double value : line) squares.push_back((value - mean) * (value - mean));
  return total(squares) / static_cast<double>(std::max<int64_t>(std::ssize(line) - correction, 0));
}

double position_of_extreme(const Line& line, int sign) {
  size_t best = 0;
  for (size_t i = 1; i < line.size() && !std::isnan(line[best]); ++i) {
    if (std::isnan(line[i]) || sign * line[i] > sign * line[best]) best = i;
  }
  return static_cast<double>(best);
}

Array extreme(const Array& x, const Array& chooser, const Shape& axes, bool keep_axes, int sign) {
  const Array best = fold(chooser, axes, true,
                          [=](const Line& line) { return line[static_cast<size_t>(position_of_extreme(line, sign))]; });
  const Array ties = zip(chooser, best, [](double a, double b) { return a == b || std::isnan(a) ? 1 : 0; });
  const Array chosen = zip(x, ties, [](double value, double tie) { return tie != 0 ? value : 0; });
  return zip(fold(chosen, axes, keep_axes, total), fold(ties, axes, keep_axes, total), std::divides());
}

Array batched_matmul(const Array& a, const Array& b) {
  const Shape batch = add(Array(without_last(a.shape, 2)), Array(without_last(b.shape, 2))).shape;
  const auto matrices = [&batch](const Array& x) {
    const Array all = add(x, Array(followed_by(batch, {1, 1})));
    return reshape(all, {batch.numel(), x.shape[-2], x.shape[-1]});
  };
  const auto matrix = [](const Array& x, int64_t i) {
    return reshape(slice(x, 0, i, i + 1), {x.shape[1], x.shape[2]});
  };
  const Array left = matrices(a);
  const Array right = matrices(b);
  Array result(followed_by(batch, {a.shape[-2], b.shape[-1]}));
  for (int64_t i = 0; i < batch.numel(); ++i) {
    const Array product = matmul(matrix(left, i), matrix(right, i));
    std::copy(product.values.begin(), product.values.end(), result.values.begin() + i * product.size());
  }
  return result;
}

Array gather(const Array& x, int axis, const Array& indices) {
  Shape strides = packed_strides(x.shape);
  const int64_t step = strides[axis];
  strides[axis] = 0;
  const std::vector<int64_t> starts = positions(indices.shape, strides);
  Array result(indices.shape);
  for (int64_t i = 0; i < result.size(); ++i) result[i] = x[starts[i] + static_cast<int64_t>(indices[i]) * step];
  return result;
}

Array index_select(const Array& x, int axis, const Array& indices) {
  Shape shape;
  for (int i = 0; i < x.shape.rank(); ++i) {
    for (const int64_t size : i == axis ? indices.shape : Shape{x.shape[i]}) shape.push_back(size);
  }
  const auto pick = [&indices](const Line& line) {
    return map(indices, [&line](double index) { return line[static_cast<size_t>(index)]; }).values;
  };
  return reshape(along(x, axis, indices.size(), pick), shape);
}

Array log_softmax(const Array& x, int axis) {
  return along(x, axis, x.shape[axis], [](Line line) {
    long double sum = 0;
    for (const double value : line) sum += std::exp(value);
    for (double& value : line) value -= static_cast<double>(std::log(sum));
    return line;
  });
}

Array softmax(const Array& x, int axis) {
  return map(log_softmax(x, axis), [](double value) { return std::exp(value); });
}

Array attention_weights(const Array& q, const Array& k, const Array& added, double scale, bool causal, int64_t offset) {
  Shape order;
  for (int axis = 0; axis < k.shape.rank(); ++axis) order.push_back(axis);
  std::swap(order[-1], order[-2]);
  Array scores = add(multiply(batched_matmul(q, permute(k, order)), filled({}, scale)), added);
  const int64_t keys = scores.shape[-1];
  for (int64_t i = 0; causal && i < scores.size(); ++i) {
    if (i % keys > offset + i / keys % scores.shape[-2]) scores[i] = -HUGE_VAL;
  }
  return map(softmax(scores, -1), [](double weight) { return std::isnan(weight) ? 0 : weight; });
}

Array group_norm(const Array& x, int64_t groups, double epsilon) {
  if (x.size() == 0) return x;
  const Array grouped = reshape(x, {x.shape[0], x.size() / x.shape[0] / x.shape[-1], groups, x.shape[-1] / groups});
  const Array deviations =
      fold(grouped, {1, 3}, true, [=](const Line& line) { return std::sqrt(variance(line, 0) + epsilon); });
  return reshape(zip(zip(grouped, fold(grouped, {1, 3}, true, average), std::minus()), deviations, std::divides()),
                 x.shape);
}

Array reduced(const Array& losses, Reduction reduction) {
  return reduction == Reduction::kNone ? losses : reduction == Reduction::kSum ? sum(losses) : mean(losses);
}

Array cross_entropy(const Array& logits, const Array& targets, const Array& weights,
                    const CrossEntropyOptions& options) {
  const int64_t classes = logits.shape[-1];
  const bool numbered = targets.shape != logits.shape;
  const Array logs = log_softmax(logits, -1);
  Array losses(without_last(logits.shape, 1));
  double divisor = 0;
  for (int64_t i = 0; i < logits.size(); ++i) {
    if (numbered && targets[i / classes] == options.ignore_index) continue;
    const double wanted = numbered ? (targets[i / classes] == static_cast<double>(i % classes) ? 1 : 0) : targets[i];
    const double share =
        wanted * (1 - options.label_smoothing) + options.label_smoothing / static_cast<double>(classes);
    if (share != 0) losses[i / classes] -= share * weights[i % classes] * logs[i];
    divisor += wanted * weights[i % classes];
  }
  if (numbered && options.reduction == Reduction::kMean) return filled({}, sum(losses)[0] / divisor);
  return reduced(losses, options.reduction);
}

Array avg_pool2d(const Array& x, const AvgPoolOptions& options) {
  return pool(x, options, [&](const Line& window, int64_t padded) {
    return options.count_include_pad ? total(window) / static_cast<double>(padded) : average(window);
  });
}

Array max_pool2d(const Array& x, const MaxPoolOptions& options) {
  return pool(x, options, [](const Line& window, int64_t) { return *std::max_element(window.begin(), window.end()); });
}

Array adaptive_avg_pool2d(const Array& x, Size2 size) {
  return separable(x, size, [&](const Line& line, int Size2::*side, int output) {
    const auto edge = [&](int at) { return static_cast<double>(at * std::ssize(line)) / size.*side; };
    return average(
        clipped(line, static_cast<int64_t>(edge(output)), static_cast<int64_t>(std::ceil(edge(output + 1)))));
  });
}

Array resize(const Array& x, Size2 size, Interpolation interpolation) {
  return separable(x, size, [&](const Line& line, int Size2::*side, int output) {
    if (interpolation == Interpolation::kNearest) return line[output * line.size() / size.*side];
    const auto last = static_cast<double>(line.size() - 1);
    const double at = interpolation == Interpolation::kBilinear ? (output + 0.5) * (last + 1) / size.*side - 0.5
                                                                : output * last / std::max(size.*side - 1, 1);
    double sum = 0;
    for (size_t i = 0; i < line.size(); ++i) {
      sum += line[i] * std::max(1 - std::abs(std::clamp(at, 0.0, last) - static_cast<double>(i)), 0.0);
    }
    return sum;
  });
}

Array conv_transpose2d(const Array& x, const Array& weights, const Conv2dOptions& options, Size2 output_padding) {
  const auto reached = [&](int Size2::*side, int64_t at, int64_t tap) {
    return at * options.stride.*side + tap * options.dilation.*side - options.padding.*side;
  };
  const auto extent = [&](int Size2::*side, int axis) {
    return reached(side, x.shape[axis] - 1, weights.shape[axis] - 1) + 1 - options.padding.*side + output_padding.*side;
  };
  const int64_t depth = weights.shape[3];
  Array result({x.shape[0], extent(&Size2::height, 1), extent(&Size2::width, 2), depth * options.groups});
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t channel = i % x.shape[3];
    const int64_t pixel = i / x.shape[3];
    for (int64_t tap = 0; tap < weights.shape[1] * weights.shape[2]; ++tap) {
      const int64_t row = reached(&Size2::height, pixel / x.shape[2] % x.shape[1], tap / weights.shape[2]);
      const int64_t col = reached(&Size2::width, pixel % x.shape[2], tap % weights.shape[2]);
      if (row < 0 || row >= result.shape[1] || col < 0 || col >= result.shape[2]) continue;
      double* out =
          result.pixel(pixel / x.shape[2] / x.shape[1], row, col) + channel / (x.shape[3] / options.groups) * depth;
      for (int64_t c = 0; c < depth; ++c) out[c] += x[i] * weights.pixel(channel, 0, tap)[c];
    }
  }
  return result;
}

}  // namespace berth::test::math
