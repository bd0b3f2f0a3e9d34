#include <fmt/core.h>

#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/placement/scope.h"
#include "berth/train/layers.h"

namespace berth::nn::init {
namespace {

constexpr float kUniformBound = std::numbers::sqrt3_v<float>;  // For a deviation of 1.

// `make` runs on the CPU.
void assign(const Tensor& x, const std::function<Tensor()>& make) {
  const DeviceScope on(Device("cpu"));
  x.detach().copy_from(make());
}

std::vector<float> standard_normals(int64_t count) { return berth::normal({count}, 0, 1, weight_random()).to_vector(); }

// How many inputs each output has, or the reverse.
int64_t fan_of(std::string_view function, const Tensor& x, Fan fan) {
  if (x.rank() < 2) {
    throw InvalidArgument(fmt::format("{}: got shape {}, expected at least two axes", function, to_string(x.shape())));
  }
  return x.numel() == 0 ? 1 : x.numel() / x.size(fan == Fan::kIn ? 0 : -1);
}

float kaiming_deviation(std::string_view function, const Tensor& x, Fan fan, float gain) {
  return gain / std::sqrt(static_cast<float>(fan_of(function, x, fan)));
}

float xavier_deviation(std::string_view function, const Tensor& x, float gain) {
  return gain * std::sqrt(2 / static_cast<float>(fan_of(function, x, Fan::kIn) + fan_of(function, x, Fan::kOut)));
}

// Modified Gram-Schmidt on normal rows, which makes every such matrix equally likely.
Tensor orthonormal_rows(int64_t rows, int64_t cols, float gain) {
  const std::vector<float> drawn = standard_normals(rows * cols);
  std::vector<double> all(drawn.begin(), drawn.end());
  const auto dot = [cols](const double* a, const double* b) { return std::transform_reduce(a, a + cols, b, 0.0); };
  for (double* row = all.data(); row != all.data() + all.size(); row += cols) {
    for (const double* earlier = all.data(); earlier != row; earlier += cols) {
      const double along = dot(row, earlier);
      for (int64_t i = 0; i < cols; ++i) row[i] -= along * earlier[i];
    }
    const double length = std::sqrt(dot(row, row));
    for (int64_t i = 0; i < cols; ++i) row[i] /= length;
  }
  std::vector<float> scaled(all.size());
  std::ranges::transform(all, scaled.begin(), [gain](double value) { return static_cast<float>(gain * value); });
  return berth::constant(scaled, {rows, cols});
}

}  // namespace

void constant(const Tensor& x, float value) { x.detach().fill(value); }

void uniform(const Tensor& x, float low, float high) {
  assign(x, [&] { return berth::uniform(x.shape(), low, high, weight_random()); });
}

void normal(const Tensor& x, float mean, float deviation) {
  assign(x, [&] { return berth::normal(x.shape(), mean, deviation, weight_random()); });
}

void trunc_normal(const Tensor& x, float mean, float deviation, float low, float high) {
  const auto below = [&](double bound) { return std::erfc((mean - bound) / deviation / std::numbers::sqrt2) / 2; };
  if (!(deviation > 0 && below(high) - below(low) >= 0.01)) {
    throw InvalidArgument(fmt::format(
        "trunc_normal: got [{}, {}] for a mean of {} and a deviation of {}, expected at least 1% of the values there",
        low, high, mean, deviation));
  }
  assign(x, [&] {
    std::vector<float> kept;
    while (std::ssize(kept) < x.numel()) {
      for (const float drawn : standard_normals(x.numel() - std::ssize(kept))) {
        if (const float value = mean + deviation * drawn; value >= low && value <= high) kept.push_back(value);
      }
    }
    return berth::constant(kept, x.shape());
  });
}

void xavier_uniform(const Tensor& x, float gain) {
  const float bound = kUniformBound * xavier_deviation("xavier_uniform", x, gain);
  uniform(x, -bound, bound);
}

void xavier_normal(const Tensor& x, float gain) { normal(x, 0, xavier_deviation("xavier_normal", x, gain)); }

void kaiming_uniform(const Tensor& x, Fan fan, float gain) {
  const float bound = kUniformBound * kaiming_deviation("kaiming_uniform", x, fan, gain);
  uniform(x, -bound, bound);
}

void kaiming_normal(const Tensor& x, Fan fan, float gain) {
  normal(x, 0, kaiming_deviation("kaiming_normal", x, fan, gain));
}

void orthogonal(const Tensor& x, float gain) {
  const int64_t inputs = fan_of("orthogonal", x, Fan::kIn);
  if (x.numel() == 0) return;
  assign(x, [&] {
    const int64_t outputs = x.size(0);
    const Tensor wide = orthonormal_rows(std::min(outputs, inputs), std::max(outputs, inputs), gain);
    return reshape(outputs <= inputs ? wide : transpose(wide, 0, 1), x.shape());
  });
}

}  // namespace berth::nn::init
