// Values always answer to the reference. The gradient of the plain float32 run answers to finite differences of the
// reference, and then serves as the standard for every element of the gradients in other layouts and dtypes.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <sstream>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "kernels/shared/lane.h"
#include "tests/core/ops/layout.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

// Rows with more elements than this get fewer variants and probes.
constexpr int64_t kLargeRow = 12000;

enum class Wanted { kEveryGradient, kFirstGradient, kOtherGradients, kNoGradient };

struct Variant {
  const char* name;
  Layout layout;
  bool for_large_rows = false;
  bool into = false;
  bool reused = false;
  bool retained = false;
  Wanted wanted = Wanted::kEveryGradient;
};

constexpr Variant kPlain = {.name = "packed", .for_large_rows = true};
constexpr Variant kVariants[] = {
    kPlain,
    {.name = "unaligned channel slices", .layout = {.before = 1, .after = 2}, .for_large_rows = true},
    {.name = "aligned channel slices", .layout = {.before = 16, .after = 8}},
    {.name = "cropped on every axis", .layout = {.before = 1, .every_axis = true}},
    {.name = "transposed", .layout = {.transposed = true}},
    {.name = "shifted by one element", .layout = {.shifted = true}},
    {.name = "into a channel slice", .for_large_rows = true, .into = true},
    {.name = "inputs used three times", .for_large_rows = true, .reused = true},
    {.name = "a retained graph", .retained = true},
    {.name = "only the first input's gradient", .wanted = Wanted::kFirstGradient},
    {.name = "all but the first input's gradient", .wanted = Wanted::kOtherGradients},
    {.name = "no gradient", .wanted = Wanted::kNoGradient}};

// The derivative of seed . result along a direction in one input.
struct Probe {
  size_t input;
  std::vector<std::pair<int64_t, float>> direction;
  double derivative = 0;
};

struct Sample {
  Arrays inputs;
  Array result;
  Array seed;
  int64_t elements = 0;
  std::vector<Probe> probes;
};

double largest(const std::vector<double>& values) {
  double result = 0;
  for (const double value : values) result = std::isfinite(value) ? std::max(result, std::abs(value)) : result;
  return result;
}

// Half the distance between neighbouring values near 1.
double rounding(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1p-11;
  return dtype == DType::kBFloat16 ? 0x1p-8 : 0;
}

Array to_array(const Shape& shape, const std::vector<float>& values, bool narrow) {
  Array array(shape);
  for (int64_t i = 0; i < array.size(); ++i) {
    const float value = values.at(i);
    array[i] = narrow ? kernels::from_float16(kernels::to_float16(kernels::from_bfloat16(kernels::to_bfloat16(value))))
                      : value;
  }
  return array;
}

double derivative(const Row& row, const Sample& sample, const Probe& probe) {
  constexpr double kStep = 0x1p-22;
  const auto moved_by = [&](double step) {
    Arrays moved = sample.inputs;
    for (const auto& [at, weight] : probe.direction) moved[probe.input][at] += step * weight;
    return row.reference({moved, sample.inputs});
  };
  const Array above = moved_by(kStep);
  const Array below = moved_by(-kStep);
  double total = 0;
  for (int64_t i = 0; i < above.size(); ++i) total += sample.seed[i] * (above[i] - below[i]);
  return total / (2 * kStep);
}

// Each element alone where that is cheap, and otherwise random directions and the two ends.
void add_probes(const Row& row, size_t input, Sample& sample) {
  const int64_t count = sample.inputs[input].size();
  const auto add = [&](std::vector<std::pair<int64_t, float>> direction) {
    Probe& probe = sample.probes.emplace_back(Probe{input, std::move(direction)});
    probe.derivative = derivative(row, sample, probe);
  };
  if (count * sample.elements <= 60000) {
    for (int64_t at = 0; at < count; ++at) add({{at, 1}});
    return;
  }
  for (const uint32_t stream : {200, 201}) {
    std::vector<std::pair<int64_t, float>> direction;
    for (const float value : noise(stream, count, -1, 1)) direction.emplace_back(direction.size(), value < 0 ? -1 : 1);
    add(std::move(direction));
  }
  if (sample.elements > kLargeRow) return;
  add({{0, 1}});
  add({{count - 1, 1}});
}

// Narrow samples are exact in both 16-bit types. The others use all of float32's bits, which exposes TF32.
Sample make_sample(const Row& row, bool narrow) {
  Sample sample;
  for (const Input& input : row.inputs) {
    const auto stream = static_cast<uint32_t>(sample.inputs.size());
    std::vector<float> values =
        input.values.empty() ? noise(stream, input.shape.numel(), input.low, input.high) : input.values;
    if (input.dtype && !is_floating(*input.dtype)) {
      for (float& value : values) value = std::trunc(value);
    }
    sample.inputs.push_back(to_array(input.shape, values, narrow && (input.differentiable || !input.dtype)));
    sample.elements += input.shape.numel();
  }
  sample.result = row.reference({sample.inputs, sample.inputs});
  sample.seed = to_array(sample.result.shape, noise(kSeedStream, sample.result.size(), -0.5, 1), narrow);
  sample.elements += sample.result.size();
  for (size_t i = 0; i < row.inputs.size(); ++i) {
    if (!narrow && row.options.has_gradient && row.inputs[i].differentiable) add_probes(row, i, sample);
  }
  return sample;
}

// The references take longer than the ops, so every device shares them.
const Sample& sample_of(const Row& row, bool narrow) {
  static std::map<std::pair<const Row*, bool>, Sample> samples;
  const auto found = samples.find({&row, narrow});
  return found != samples.end() ? found->second : samples[{&row, narrow}] = make_sample(row, narrow);
}

bool wants_gradient(const Row& row, const Variant& variant, size_t input) {
  if (!row.options.has_gradient || !row.inputs[input].differentiable) return false;
  if (variant.wanted == Wanted::kFirstGradient) return input == 0;
  return variant.wanted == Wanted::kOtherGradients ? input > 0 : variant.wanted == Wanted::kEveryGradient;
}

// Gives each input 2.5 times its gradient: twice within one graph, behind another op, and once in a second graph.
void backward_reused(const Row& row, const Operands& operands, const Tensor& result, const Tensor& seed) {
  Operands behind = operands;
  for (Tensor& input : behind.inputs) input = input.requires_grad() ? input * 1.0F : input;
  (row.call(behind) + row.call(behind) * 0.5F).backward(seed);
  result.backward(seed);
}

Outcome run(const Row& row, const Sample& sample, DType dtype, const Variant& variant) {
  // Otherwise an op that writes nothing could find the last run's answer in its memory.
  full({2 * sample.elements + 1024}, NAN);

  std::vector<Embedded> inputs;
  Operands operands{.dtype = dtype};
  for (size_t i = 0; i < row.inputs.size(); ++i) {
    const Embedded& input = inputs.emplace_back(sample.inputs[i], row.inputs[i].dtype.value_or(dtype), variant.layout);
    if (wants_gradient(row, variant, i)) input.buffer().set_requires_grad();
    operands.inputs.push_back(input.view());
  }
  const DType result_dtype = row.options.result.value_or(dtype);
  std::optional<Embedded> into;
  if (variant.into) operands.into = into.emplace(sample.seed, result_dtype, Layout{.before = 3, .after = 2}).view();

  const Tensor result = row.call(operands);
  EXPECT_EQ(to_string(result.shape()), to_string(sample.result.shape));
  EXPECT_EQ(to_string(result.dtype()), to_string(result_dtype));
  EXPECT_EQ(result.device().name(), current_device().name());
  const std::vector<float> values = result.to_vector();
  Outcome outcome{{values.begin(), values.end()}, std::vector<std::vector<double>>(inputs.size())};
  if (into) expect_close("`into`", into->read(), outcome.result, 0);

  const bool any_wanted =
      std::any_of(inputs.begin(), inputs.end(), [](auto& one) { return one.buffer().requires_grad(); });
  EXPECT_EQ(result.requires_grad(), any_wanted);
  if (any_wanted) {
    const Embedded seed(sample.seed, result_dtype, variant.layout);
    if (variant.retained) result.backward(seed.view(), /*retain_graph=*/true);
    variant.reused ? backward_reused(row, operands, result, seed.view()) : result.backward(seed.view());
    expect_close("the seed, afterwards", seed.read(), sample.seed.values, 0);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    expect_close(fmt::format("input {}, afterwards", i), inputs[i].read(), sample.inputs[i].values, 0);
    const Tensor gradient = inputs[i].buffer().grad();
    EXPECT_EQ(gradient.defined(), wants_gradient(row, variant, i)) << "the gradient of input " << i;
    if (gradient.defined()) outcome.gradients[i] = inputs[i].gather(gradient, 0);
    for (double& value : outcome.gradients[i]) value /= variant.reused ? 2.5 : variant.retained ? 2 : 1;
  }
  return outcome;
}

void check_probes(const Row& row, const Sample& sample, const Outcome& outcome) {
  for (const Probe& probe : sample.probes) {
    const std::vector<double>& gradient = outcome.gradients[probe.input];
    double along = 0;
    for (const auto& [at, weight] : probe.direction) along += gradient.at(at) * weight;
    // Independent errors add in quadrature. The constant is the noise of the finite differences themselves.
    const double allowed = row.options.tolerance * largest(gradient) * std::sqrt(probe.direction.size()) + 1e-7;
    ASSERT_NEAR(along, probe.derivative, allowed)
        << "the gradient of input " << probe.input << " against finite differences, along " << probe.direction.size()
        << " elements from number " << probe.direction[0].first;
  }
}

void check_variant(const Row& row, const Sample& sample, const Outcome& standard, DType dtype, const Variant& variant) {
  SCOPED_TRACE(fmt::format("{}, {}", to_string(dtype), variant.name));
  const RowOptions& options = row.options;
  const Outcome outcome = run(row, sample, dtype, variant);
  const double floor = dtype == DType::kFloat16 ? 0x1p-23 : 0;  // Subnormals have few bits.
  const double step = rounding(options.depth > 1 ? dtype : options.result.value_or(dtype)) * options.depth;
  // A bias or a residual may be added to a result that is already rounded.
  expect_close("the result", outcome.result, sample.result.values, options.tolerance + 2 * step, floor);
  const double gradient_step = std::max(rounding(dtype), rounding(options.result.value_or(dtype))) * options.depth;
  for (size_t i = 0; i < row.inputs.size(); ++i) {
    if (!wants_gradient(row, variant, i)) continue;
    expect_close(fmt::format("the gradient of input {}", i), outcome.gradients[i], standard.gradients[i],
                 options.tolerance + (variant.reused ? 4 : 3) * gradient_step, floor);
  }
}

void check_dtypes(const Row& row, bool narrow, std::initializer_list<DType> dtypes) {
  const Sample& sample = sample_of(row, narrow);
  const Outcome standard = run(row, sample, DType::kFloat32, kPlain);
  check_probes(row, sample, standard);
  for (const DType dtype : dtypes) {
    for (const Variant& variant : kVariants) {
      const bool partial = variant.wanted == Wanted::kFirstGradient || variant.wanted == Wanted::kOtherGradients;
      if ((partial && row.inputs.size() < 2) || (variant.into && !row.options.takes_into)) continue;
      if (sample.elements > kLargeRow && !variant.for_large_rows) continue;
      check_variant(row, sample, standard, dtype, variant);
    }
  }
}

bool is_kept_to_float32(const Row& row) {
  const char* words = std::getenv("BERTH_TEST_FLOAT32_ROWS");
  std::istringstream list(words != nullptr ? words : "");
  for (std::string word; std::getline(list, word, '|');) {
    if (row.name.find(word) != std::string::npos) return true;
  }
  return false;
}

}  // namespace

void expect_close(const std::string& what, const std::vector<double>& actual, const std::vector<double>& expected,
                  double tolerance, double floor) {
  ASSERT_EQ(actual.size(), expected.size()) << what;
  const double allowed = tolerance * largest(expected) + floor;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= allowed) continue;
    if (std::isnan(actual[i]) && std::isnan(expected[i])) continue;
    FAIL() << fmt::format("{}: element {} of {} is {:.9g}; expected {:.9g} within {:.3g}", what, i, actual.size(),
                          actual[i], expected[i], allowed);
  }
}

Outcome run_plain(const Row& row) { return run(row, sample_of(row, false), DType::kFloat32, kPlain); }

void check_row(const Row& row) {
  SCOPED_TRACE(row.name);
  const size_t memory_before = get_memory_info(current_device()).current;
  try {
    check_dtypes(row, false, {DType::kFloat32});
    if (!is_kept_to_float32(row)) check_dtypes(row, true, {DType::kBFloat16, DType::kFloat16});
  } catch (const std::exception& error) {
    ADD_FAILURE() << "threw: " << error.what();
  }
  EXPECT_EQ(get_memory_info(current_device()).current, memory_before) << "a leak";
  // The next row then maps its own pages, and the test device has few to guard.
  release_cached_memory(current_device());
}

}  // namespace berth::test
