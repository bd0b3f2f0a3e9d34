// The fused convolutions' own code, warps included, against plain loops.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <numeric>
#include <set>

#include "kernels/shared/fused_conv.h"
#include "runtime/launch.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/fused/layers.h"
#include "tests/kernels/cuda/fused/reference.h"
#include "tests/support/emulated_gpu/emulated_gpu.h"
#include "tests/support/emulated_gpu/host_grid.h"
#include "tests/support/emulated_gpu/host_warps.h"
#include "tests/support/gpu.h"

namespace berth::kernels::cuda {
namespace {

constexpr Activation kActivations[] = {Activation::kSilu, Activation::kRelu, Activation::kRelu6, Activation::kNone};

double exact_value(Activation activation, double z) {
  if (activation == Activation::kSilu) return z / (1 + std::exp(-z));
  if (activation == Activation::kNone) return z;
  return std::clamp(z, 0.0, activation == Activation::kRelu ? INFINITY : 6.0);
}

double exact_slope(Activation activation, double z) {
  if (activation == Activation::kSilu) return (1 + std::exp(-z) * (1 + z)) / std::pow(1 + std::exp(-z), 2);
  return activation == Activation::kNone || (z > 0 && (activation == Activation::kRelu || z < 6)) ? 1 : 0;
}

// NormCoefficients, then an offset and a slope, then room for gamma and beta or their gradients.
struct Table : HostMatrix {
  enum Row { kMean, kInverse, kScale, kBeta, kOffset, kSlope, kFirst, kSecond, kRows };

  explicit Table(int channels) : HostMatrix(kRows, channels) {}

  float* row(int index) const { return floats() + index * matrix().pitch; }
  NormCoefficients coefficients(int first = 0) const {
    return {row(kMean) + first, row(kInverse) + first, row(kScale) + first, row(kBeta) + first};
  }
  double centered(double x, int64_t col) const { return x - at(kMean, col); }
  double normalized(double x, int64_t col) const { return centered(x, col) * at(kScale, col) + at(kBeta, col); }
};

// An input whose parts each have memory of their own. With `parts` above one, the second is not normalised. A stem's
// input is bytes, unless `first_activation` is odd.
struct Input {
  Input(int64_t pixels, int channels, DType dtype, int parts, int first_activation)
      : table(channels), values(pixels * channels) {
    if (channels == kStemColours) {
      const bool is_bytes = first_activation % 2 == 0;
      const HostMatrix& image = memory.emplace_back(pixels, channels, is_bytes ? DType::kUInt8 : dtype, 0, 1);
      x = {1, {{channels, image.matrix()}}, 0.3F, -2};
      values = image.values();
      for (float& value : values) value = is_bytes ? rounded(value * x.byte_scale + x.byte_shift, dtype) : value;
      return;
    }
    const int vectors = channels / kFusedChannels;
    parts = std::min(parts, vectors);
    for (int i = 0; i < parts; ++i) {
      const int first = vectors * i / parts * kFusedChannels;
      const int count = vectors * (i + 1) / parts * kFusedChannels - first;
      const HostMatrix& raw = memory.emplace_back(pixels, count, dtype, 8 * i, 8);
      const Activation activation = kActivations[(first_activation + i) % 4];
      x.parts[x.count++] = {count, raw.matrix(), i == 1 ? NormCoefficients() : table.coefficients(first), activation};
      for (int64_t at = 0; at < pixels * count; ++at) {
        const int64_t col = first + at % count;
        const float value = raw.at(at / count, at % count);
        values[at / count * channels + col] =
            i == 1 ? value : rounded(static_cast<float>(exact_value(activation, table.normalized(value, col))), dtype);
      }
    }
  }

  Table table;
  std::deque<HostMatrix> memory;
  ConvInput x;
  std::vector<float> values;  // What the convolution sees.
};

double step_of(DType dtype) { return dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-11; }

// Each value may be off by `own` times itself and `typical` times their root mean square.
void expect_near(const char* what, const std::vector<float>& actual, const std::vector<double>& expected, double own,
                 double typical) {
  ASSERT_EQ(actual.size(), expected.size());
  const double floor = typical * std::sqrt(std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0) /
                                           static_cast<double>(expected.size()));
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i], floor + own * std::abs(expected[i])) << what << " at " << i;
  }
}

std::vector<float> row_of(const Table& table, int index) {
  return {table.row(index), table.row(index) + table.matrix().pitch};
}

// On a card with this many multiprocessors, so that blocks take several tiles.
FusedCall plan(const Kernel& kernel, Card card, int multiprocessors) {
  card.multiprocessors = multiprocessors;
  return std::get<FusedCall>(choose_route(kernel, card, nullptr));
}

void run(const FusedCall& call, Order order) {
  const HostMatrix scratch(1, static_cast<int64_t>(call.grid.scratch_bytes / sizeof(float)));
  run_fused(call, scratch.floats(), order);
}

struct Case {
  Layer layer;
  ConvShape shape;
  DType dtype;
  int options;  // Bits that turn the optional parts of a kernel on, and choose its activations.

  bool has(int bit) const { return (options >> bit & 1) != 0; }
  int64_t in_pixels() const { return int64_t{shape.batch} * shape.y.in * shape.x.in; }
  int64_t out_pixels() const { return int64_t{shape.batch} * shape.y.out * shape.x.out; }
  int64_t weights() const { return weight_count(shape); }
  Order order() const { return has(0) == has(2) ? Order::kAscending : Order::kDescending; }
  std::string name() const {
    return testing::PrintToString(std::vector{layer.in, layer.out, layer.kernel, layer.stride, shape.batch, shape.y.in,
                                              shape.x.in, options, static_cast<int>(dtype)});
  }
};

// Gives the variant.
int check_forward(const Case& test, float bias_shift = 0) {
  SCOPED_TRACE(test.name());
  const int channels = test.layer.out;
  const Input input(test.in_pixels(), test.layer.in, test.dtype, 1 + test.options % 4, test.options / 2);
  const HostMatrix weights(1, test.weights(), test.dtype);
  HostMatrix bias(1, channels);
  for (int col = 0; col < channels; ++col) bias.set(0, col, bias.at(0, col) + bias_shift);
  const HostMatrix y(test.out_pixels(), channels, test.dtype, 16, 8);
  const Table table(channels);
  FusedConvForward kernel{test.shape, input.x, weights.buffer(), test.has(0) ? bias.floats() : nullptr, y.matrix()};
  if (!test.has(2)) {
    kernel.statistics = {{test.out_pixels(), channels},
                         y.matrix(),
                         {.gamma = table.row(Table::kFirst),
                          .beta = table.row(Table::kSecond),
                          .epsilon = 1e-3F,
                          .out = table.coefficients()}};
  }
  const FusedCall call = plan(kernel, test.layer.card, 2);
  run(call, test.order());

  const std::vector<float> result = y.values();
  std::vector<double> expected = test::conv_reference(test.shape, input.values, weights.values(), result).y;
  for (size_t i = 0; test.has(0) && i < expected.size(); ++i) expected[i] += bias.floats()[i % channels];
  // An input that is rounded the other way moves a result by a fraction of a step.
  expect_near("y", result, expected, step_of(test.dtype), step_of(test.dtype) / 2);
  if (!kernel.has_statistics()) return call.grid.variant;

  const auto count = static_cast<double>(test.out_pixels());
  std::vector<double> mean(channels);
  std::vector<double> inverse(channels);
  for (size_t i = 0; i < result.size(); ++i) mean[i % channels] += result[i] / count;
  for (size_t i = 0; i < result.size(); ++i)
    inverse[i % channels] += std::pow(result[i] - mean[i % channels], 2) / count;
  for (double& value : inverse) value = 1 / std::sqrt(value + 1e-3);
  expect_near("the mean", row_of(table, Table::kMean), mean, 1e-6, 1e-5);
  expect_near("the inverse deviation", row_of(table, Table::kInverse), inverse, 1e-4, 0);

  // No sum depends on which block or warp comes first.
  const std::vector<float> first = table.values();
  run(call, test.order() == Order::kAscending ? Order::kDescending : Order::kAscending);
  EXPECT_EQ(table.values(), first);
  EXPECT_EQ(y.values(), result);
  return call.grid.variant;
}

int check_backward(const Case& test) {
  SCOPED_TRACE(test.name());
  const auto [in, out, side, stride, card, groups] = test.layer;
  const bool is_stem = in == kStemColours;
  const bool finishes = test.has(0) && !is_stem;
  const bool normalizes = !test.has(2);
  const bool accumulates = test.has(1);
  const Input input(test.in_pixels(), in, test.dtype, finishes ? 1 : 4, test.options / 2);
  const HostMatrix weights(1, test.weights(), test.dtype);
  const HostMatrix y(test.out_pixels(), out, test.dtype, 8);
  const HostMatrix dy(test.out_pixels(), out, test.dtype, 24, 8);
  const HostMatrix dx(test.in_pixels(), in, test.dtype, 16, 8);
  const Table table(out);
  const Activation activation = kActivations[test.options % 4];
  const Table& sums = input.table;

  std::vector<float> gradient = dy.values();
  for (int64_t i = 0; normalizes && i < std::ssize(gradient); ++i) {
    const int64_t col = i % out;
    const float raw = y.at(i / out, col);
    const double inner = gradient[i] * exact_slope(activation, table.normalized(raw, col)) -
                         table.at(Table::kOffset, col) - table.centered(raw, col) * table.at(Table::kSlope, col);
    gradient[i] = rounded(static_cast<float>(inner * table.at(Table::kScale, col)), test.dtype);
  }
  test::ConvReference expected = test::conv_reference(test.shape, input.values, weights.values(), gradient);
  const std::vector<float> before = dx.values();
  const std::vector<float> raw_x = input.memory[0].values();
  for (int64_t i = 0; i < std::ssize(before); ++i) {
    if (accumulates) expected.dx[i] += before[i];
    if (finishes) expected.dx[i] *= exact_slope(input.x.parts[0].activation, sums.normalized(raw_x[i], i % in));
  }

  FusedConvBackward kernel{test.shape, input.x, weights.buffer(), {.dy = dy.matrix()}, is_stem ? Matrix() : dx.matrix(),
                           accumulates};
  if (normalizes) {
    kernel.output = {
        y.matrix(), dy.matrix(), table.coefficients(), activation, table.row(Table::kOffset), table.row(Table::kSlope)};
  }
  if (finishes) {
    kernel.input_norm = {{test.in_pixels(), in},
                         {input.x.parts[0].values, dx.matrix(), sums.coefficients(), Activation::kNone,
                          sums.row(Table::kOffset), sums.row(Table::kSlope)},
                         true,
                         {{sums.row(Table::kFirst)}},
                         {{sums.row(Table::kSecond)}}};
  }
  const FusedCall call = plan(kernel, card, 4);
  const HostMatrix parts(call.grid.blocks, test.weights());
  kernel.weight_parts = parts.floats();
  run(call, test.order());

  const std::vector<float> result = dx.values();
  if (!is_stem) expect_near("dx", result, expected.dx, step_of(test.dtype), step_of(test.dtype));
  std::vector<float> dweights(test.weights());
  for (int64_t i = 0; i < call.grid.blocks * test.weights(); ++i) dweights[i % test.weights()] += parts.floats()[i];
  expect_near("the weights' gradient", dweights, expected.dweights, 1e-5, step_of(test.dtype) / 2);
  if (finishes) {
    std::vector<double> dgamma(in);
    std::vector<double> dbeta(in);
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      dbeta[i % in] += result[i];
      dgamma[i % in] += result[i] * sums.centered(raw_x[i], i % in) * sums.at(Table::kInverse, i % in);
    }
    expect_near("gamma's gradient", row_of(sums, Table::kFirst), dgamma, 1e-5, 1e-4);
    expect_near("beta's gradient", row_of(sums, Table::kSecond), dbeta, 1e-5, 1e-4);
  }
  return call.grid.variant;
}

// Each layer runs on images with several incomplete tiles, and on some with a few pixels.
template <class Check>
size_t variants_checked(std::span<const Layer> layers, DType dtype, const Check& check) {
  std::set<int> variants;
  int options = dtype == DType::kFloat16 ? 4 : 0;
  for (const Layer& layer : layers) {
    const int stride = layer.stride;
    variants.insert(
        check(Case{layer, shape_of(layer, 2, 9 * stride - options % 2, 22 * stride - 1), dtype, options % 4}));
    check(Case{layer, shape_of(layer, 3, 1 + options % 3, 2 + options % 4), dtype, (options + 5) % 8});
    check(Case{layer, shape_of(layer, 1, 4 * stride, 20 * stride), dtype, (options + 2) % 8});
    ++options;
  }
  return variants.size();
}

class FusedKernel : public testing::TestWithParam<DType> {};

TEST_P(FusedKernel, EveryForwardVariantMatchesPlainLoops) {
  EXPECT_EQ(variants_checked(kForwardLayers, GetParam(), [](const Case& test) { return check_forward(test); }),
            std::size(kForwardVariants));
}

TEST_P(FusedKernel, EveryBackwardVariantMatchesPlainLoops) {
  EXPECT_EQ(variants_checked(kBackwardLayers, GetParam(), check_backward), std::size(kBackwardVariants));
}

// The results spread by a few steps of their dtype, so sums of plain squares would keep no digit of the variance.
TEST_P(FusedKernel, TheVarianceIsAccurateWhenTheMeanIsLarge) {
  for (const Layer& layer : {Layer{8, 24, 1}, Layer{8, 16, 3}}) {
    check_forward({layer, shape_of(layer, 3, 30, 41), GetParam(), 1}, GetParam() == DType::kFloat16 ? 8000 : 1000);
  }
}

INSTANTIATE_TEST_SUITE_P(, FusedKernel, testing::Values(DType::kBFloat16, DType::kFloat16),
                         [](const auto& info) { return std::string(to_string(info.param)); });

class FusedCheck : public EmulatedTest, public testing::WithParamInterface<std::string> {};

// On a card, this runs the variants that its shared memory allows against the libraries.
TEST_P(FusedCheck, PassesForTheseLayers) {
  std::vector dtypes{DType::kBFloat16};
  if (GetParam() == "Gpu") {
    if (const auto reason = test::reason_to_skip_gpu()) GTEST_SKIP() << *reason;
    dtypes.push_back(DType::kFloat16);
  }
  const Device device = find_device(GetParam() + ":0");
  for (const DType dtype : dtypes) {
    for (const std::span<const Layer> layers : {std::span<const Layer>(kForwardLayers), {kBackwardLayers}}) {
      for (const Layer& layer : layers)
        EXPECT_EQ(runtime::conv_fusion(device, shape_of(layer, 1, 8, 8), dtype).check.bytes, 0U);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, FusedCheck, testing::Values("Fused", "Gpu"), [](const auto& info) { return info.param; });

TEST(FusedPlan, StaysWithinEveryCardsLimits) {
  for (const Card& card : {kH100Card, kA100Card, kRtx3090Card}) {
    for (const auto& [kernel, stride] : {std::pair{1, 1}, {3, 1}, {3, 2}}) {
      for (int i = 0; i < 64 * 64; ++i) {
        const ConvShape shape = shape_of({i / 64 * 8 + 8, i % 64 * 8 + 8, kernel, stride}, 1 + i % 17, 37, 50);
        for (const FusedPass pass : {FusedPass::kForward, FusedPass::kBackward}) {
          const std::optional<FusedGrid> grid = plan_fused(pass, shape, card);
          if (!grid) continue;
          const FusedVariant& variant =
              pass == FusedPass::kForward ? kForwardVariants[grid->variant] : kBackwardVariants[grid->variant];
          // Every eight channels of a window need a thread, and so does every channel of a block.
          ASSERT_TRUE(grid->shared_bytes <= card.block_shared_bytes && grid->blocks <= grid->tiles &&
                      grid->threads <= variant.threads(variant.max_groups) && grid->depth / 8 <= grid->threads &&
                      variant.block_channels() <= grid->threads && grid->channel_blocks <= FusedGrid::kMaxChannelBlocks)
              << shape.in_channels << " to " << shape.out_channels;
        }
      }
    }
  }
}

TEST(FusedPlan, EveryCardHasRoomForStemsAndMostDepthwiseKernels) {
  for (const Card& card : {kH100Card, kA100Card, kRtx3090Card}) {
    for (const FusedPass pass : {FusedPass::kForward, FusedPass::kBackward}) {
      const auto plans = [&](const Layer& layer) {
        return plan_fused(pass, shape_of(layer, 2, 37, 50), card).has_value();
      };
      EXPECT_TRUE(plans({3, 16, 3, 2}) && plans({3, 80, 3, 2}) && plans({3, 64, 7, 2}) && plans(depthwise(2048, 1)));
      EXPECT_FALSE(plans(depthwise(2056, 1)) || plans(depthwise(12, 1)) || plans({3, 16, 5, 2}) ||
                   plans({3, 16, 3, 1}));
    }
  }
}

TEST(FusedPlan, LeavesOtherLayersToTheLibraries) {
  const auto fuses = [](const ConvShape& shape) {
    const std::optional<FusedGrid> grid = plan_fused(FusedPass::kForward, shape, kH100Card);
    return grid && is_worth_fusing(FusedPass::kForward, shape, kH100Card, *grid);
  };
  const ConvShape usual = shape_of({32, 32, 3}, 16, 80, 80);
  EXPECT_TRUE(fuses(usual));
  for (const auto& change : std::initializer_list<void (*)(ConvShape&)>{
           [](ConvShape& shape) { shape.groups = 2; }, [](ConvShape& shape) { shape.in_channels = 36; },
           [](ConvShape& shape) { shape.out_channels = 3; }, [](ConvShape& shape) { shape.x.dilation = 2; },
           [](ConvShape& shape) { shape.y.padding = 0; }, [](ConvShape& shape) { shape.y.stride = 2; },
           [](ConvShape& shape) { shape.batch = 1 << 18; }}) {
    ConvShape changed = usual;
    change(changed);
    EXPECT_FALSE(fuses(changed));
  }
  // A wide layer is fused only while it has few pixels, and images that leave most of a tile empty only while few.
  EXPECT_TRUE(fuses(shape_of({128, 128, 3}, 16, 20, 20)));
  EXPECT_FALSE(fuses(shape_of({128, 128, 3}, 64, 20, 20)));
  EXPECT_TRUE(fuses(shape_of({32, 32, 3}, 16, 7, 7)));
  EXPECT_FALSE(fuses(shape_of({32, 32, 3}, 1024, 7, 7)));
}

}  // namespace
}  // namespace berth::kernels::cuda
