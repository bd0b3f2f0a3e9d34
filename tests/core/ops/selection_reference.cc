#include "tests/core/ops/selection_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

namespace berth::test::math {
namespace {

// An axis of size one broadcasts.
int64_t offset_of(const Shape& shape, const Position& at) {
  int64_t offset = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) offset = offset * shape[axis] + (shape[axis] == 1 ? 0 : at[axis]);
  return offset;
}

void for_each_position(const Shape& shape, const std::function<void(const Position&)>& visit) {
  Position at = shape;
  for (int64_t i = 0, count = shape.numel(); i < count; ++i) {
    int64_t rest = i;
    for (int axis = shape.rank() - 1; axis >= 0; rest /= shape[axis--]) at[axis] = rest % shape[axis];
    visit(at);
  }
}

double pixel_of(double coordinate, int64_t size, const GridSampleOptions& options) {
  const auto last = static_cast<double>(size - 1);
  const double low = options.align_corners ? 0 : -0.5;
  const double high = last - low;
  double at = low + (coordinate + 1) / 2 * (high - low);
  while (options.padding == GridSampleOptions::kReflection && (at < low || at > high))
    at = 2 * (at < low ? low : high) - at;
  if (options.padding != GridSampleOptions::kZeros) at = std::clamp(at, 0.0, last);
  return options.mode == GridSampleOptions::kNearest ? std::nearbyint(at) : at;
}

}  // namespace

double element(const Array& x, const Position& at) { return x[offset_of(x.shape, at)]; }

Array tabulate(const Shape& shape, const std::function<double(const Position&)>& function) {
  Array y(shape);
  for_each_position(shape, [&](const Position& at) { y[offset_of(shape, at)] = function(at); });
  return y;
}

Array sorted_positions(const Array& x, int axis, int64_t count, bool descending) {
  return along(x, axis, count, [&](const Line& line) {
    Line order(line.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](double first, double second) {
      const double a = line[static_cast<size_t>(descending ? second : first)];
      const double b = line[static_cast<size_t>(descending ? first : second)];
      return a < b || (std::isnan(b) && !std::isnan(a));
    });
    order.resize(count);
    return order;
  });
}

Array scatter(Array x, int axis, const Array& indices, const Array& source, bool add) {
  for_each_position(indices.shape, [&](const Position& at) {
    Position to = at;
    to[axis] = static_cast<int64_t>(element(indices, at));
    double& value = x[offset_of(x.shape, to)];
    value = (add ? value : 0) + element(source, at);
  });
  return x;
}

Array einsum(std::string_view equation, const Arrays& operands) {
  std::vector<std::string> terms(1);
  for (const char each : equation) {
    if (each == ',' || each == '-') terms.emplace_back();
    if (each >= 'a') terms.back() += each;
  }
  std::string letters;
  Shape sizes;
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int axis = 0; axis < operands[i].shape.rank(); ++axis) {
      if (letters.find(terms[i][axis]) == std::string::npos) {
        letters += terms[i][axis];
        sizes.push_back(1);
      }
      int64_t& size = sizes[static_cast<int>(letters.find(terms[i][axis]))];
      size = std::max(size, operands[i].shape[axis]);
    }
  }
  const auto picked = [&letters](const Shape& all, const std::string& term) {
    Shape some;
    for (const char letter : term) some.push_back(all[static_cast<int>(letters.find(letter))]);
    return some;
  };
  Array y(picked(sizes, terms.back()));
  for_each_position(sizes, [&](const Position& at) {
    double product = 1;
    for (size_t i = 0; i < operands.size(); ++i) product *= element(operands[i], picked(at, terms[i]));
    y[offset_of(y.shape, picked(at, terms.back()))] += product;
  });
  return y;
}

Array grid_sample(const Array& x, const Array& grid, const GridSampleOptions& options) {
  Array y({grid.shape[0], grid.shape[1], grid.shape[2], x.shape[3]});
  for_each_position({grid.shape[0], grid.shape[1], grid.shape[2]}, [&](const Position& at) {
    const double* point = grid.pixel(at[0], at[1], at[2]);
    const double across = pixel_of(point[0], x.shape[2], options);
    const double down = pixel_of(point[1], x.shape[1], options);
    const auto tent = [](double from, int64_t to) {
      return std::max(0.0, 1 - std::abs(from - static_cast<double>(to)));
    };
    for (int64_t pixel = 0; pixel < x.shape[1] * x.shape[2]; ++pixel) {
      const double weight = tent(down, pixel / x.shape[2]) * tent(across, pixel % x.shape[2]);
      for (int64_t c = 0; c < x.shape[3]; ++c) y.pixel(at[0], at[1], at[2])[c] += weight * x.pixel(at[0], 0, pixel)[c];
    }
  });
  return y;
}

}  // namespace berth::test::math
