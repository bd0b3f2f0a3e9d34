// The op table. A row is one call of an op, with the same thing in double precision; check_row() does the rest.
#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "berth/core/tensor.h"
#include "tests/core/ops/array.h"

namespace berth::test {

struct Input {
  Shape shape;
  // Off-centre, so that sums do not cancel by chance.
  double low = -0.5;
  double high = 1;
  std::optional<DType> dtype;  // By default, each floating dtype in turn.
  bool differentiable = true;
  std::vector<float> values;  // By default, noise between `low` and `high`.
};

inline Input in(const Shape& shape, double low = -0.5, double high = 1) { return {shape, low, high}; }
inline Input parameter(const Shape& shape, double low = -0.75, double high = 1) {
  return {shape, low, high, DType::kFloat32};
}
inline Input fixed(const Shape& shape, double low, double high, DType dtype = DType::kFloat32) {
  return {shape, low, high, dtype, false};
}

// Loss scaling relies on an overflow reaching the gradient's norm, so no op may swallow one.
inline Input with_nan_and_infinity(const Shape& shape) {
  Input input = {.shape = shape, .differentiable = false, .values = noise(0, shape.numel(), -3, 9)};
  const float special[] = {NAN, INFINITY, -INFINITY};
  for (size_t i = 0; i < input.values.size(); i += 11) input.values[i] = special[i % 3];
  return input;
}

// What a row's call gets.
struct Operands {
  std::vector<Tensor> inputs;
  DType dtype = DType::kFloat32;
  Tensor into;  // Defined in one of the runs of a row that takes it.

  const Tensor& operator[](size_t i) const { return inputs[i]; }
};

// What a row's reference gets. Finite differences move `inputs` away from `origin`, which decides whatever the
// gradient holds constant, such as a window's maximum or the assignment of labels.
struct Point {
  const Arrays& inputs;
  const Arrays& origin;

  const Array& operator[](size_t i) const { return inputs[i]; }
};

struct RowOptions {
  std::optional<DType> result;  // By default, the dtype under test.
  bool takes_into = false;
  bool has_gradient = true;
  // In float32, as a share of the largest value in the tensor.
  double tolerance = 4e-6;
  // How many ops in a chain round their results. Each adds its share of error in the 16-bit types.
  int depth = 1;
};

struct Row {
  std::string name;
  std::vector<Input> inputs;
  std::function<Tensor(const Operands&)> call;
  std::function<Array(const Point&)> reference;
  RowOptions options;
};

#define CALL(...) [=]([[maybe_unused]] const Operands& x) { return __VA_ARGS__; }
#define MATH(...) [=]([[maybe_unused]] const Point& x) { return __VA_ARGS__; }

const std::vector<Row>& table();
std::vector<Row> array_rows();
std::vector<Row> compose_rows();
std::vector<Row> convolution_rows();
std::vector<Row> layer_rows();
std::vector<Row> recurrence_rows();
std::vector<Row> selection_rows();
std::vector<Row> update_rows();
std::vector<Row> vision_rows();
std::vector<Row> multibox_rows();
std::vector<Row> nms_rows();

// Checks values and gradients on the current device, in every floating dtype and memory layout.
void check_row(const Row& row);

// The result, then the gradient of each input; empty for an input that has none.
struct Outcome {
  std::vector<double> result;
  std::vector<std::vector<double>> gradients;
};

// One float32 run on the current device. The result's own gradient is noise(kSeedStream, ..., -0.5, 1).
inline constexpr uint32_t kSeedStream = 100;
Outcome run_plain(const Row& row);

// Fails the test at the first element that is further from `expected` than `tolerance` times its largest value.
void expect_close(const std::string& what, const std::vector<double>& actual, const std::vector<double>& expected,
                  double tolerance, double floor = 0);

}  // namespace berth::test
