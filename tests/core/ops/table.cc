#include "tests/core/ops/table.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

#include "berth/core/ops/batch_norm.h"
#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "berth/core/ops/reduction.h"
#include "berth/core/ops/spatial.h"
#include "tests/core/ops/reference.h"
#include "tests/support/test_device.h"

namespace berth::test {
namespace {

constexpr RowOptions kFloat32Result = {.result = DType::kFloat32};

void add(std::vector<Row>& rows, const std::string& suffix, std::initializer_list<Row> more) {
  for (const Row& row : more) rows.emplace_back(row).name += " " + suffix;
}

std::vector<Row> elementwise_rows() {
  std::vector<Row> rows;
  for (const Shape& shape : {Shape{}, Shape{3, 7}, Shape{2, 3, 5, 37}, Shape{0, 4}, Shape{3, 70, 131}}) {
    add(rows, to_string(shape),
        {{"relu", {in(shape, -2, 3)}, CALL(relu(x[0])), MATH(math::map(x[0], math::relu))},
         {"relu6", {in(shape, -3, 9)}, CALL(relu6(x[0])), MATH(math::map(x[0], math::relu6))},
         {"sigmoid", {in(shape, -6, 4)}, CALL(sigmoid(x[0])), MATH(math::map(x[0], math::sigmoid))},
         {"silu", {in(shape, -6, 8)}, CALL(silu(x[0])), MATH(math::map(x[0], math::silu))},
         {"softplus", {in(shape, -6, 8)}, CALL(softplus(x[0])), MATH(math::map(x[0], math::softplus))},
         {"scale", {in(shape)}, CALL(x[0] * -1.5F), MATH(math::map(x[0], [](double v) { return v * -1.5; }))},
         {"shift", {in(shape)}, CALL(x[0] + 2.0F), MATH(math::map(x[0], [](double v) { return v + 2; }))}});
  }
  const std::pair<Shape, Shape> pairs[] = {
      {{}, {}},          {{3, 37}, {3, 37}},     {{2, 3, 19}, {19}}, {{5, 1}, {4, 5, 17}},
      {{3, 1}, {1, 21}}, {{4, 9}, {}},           {{0, 3}, {3}},      {{2, 1, 3, 1, 2, 1}, {1, 2, 1, 3, 1, 2}},
      {{1}, {2, 0}},     {{7, 1, 1}, {7, 5, 1}}, {{190, 131}, {131}}};
  for (const auto& pair : pairs) {
    const std::vector<Input> two = {in(pair.first), in(pair.second, 0.5, 2)};
    add(rows, to_string(pair.first) + " " + to_string(pair.second),
        {{"add", two, CALL(x[0] + x[1]), MATH(math::add(x[0], x[1]))},
         {"subtract", two, CALL(x[0] - x[1]), MATH(math::zip(x[0], x[1], std::minus()))},
         {"multiply", two, CALL(x[0] * x[1]), MATH(math::zip(x[0], x[1], std::multiplies()))},
         {"divide", two, CALL(x[0] / x[1]), MATH(math::zip(x[0], x[1], std::divides()))}});
  }
  const Input special = with_nan_and_infinity({79});
  add(rows, "of NaN and infinity",
      {{"relu", {special}, CALL(relu(x[0])), MATH(math::map(x[0], math::relu))},
       {"relu6", {special}, CALL(relu6(x[0])), MATH(math::map(x[0], math::relu6))},
       {"sigmoid", {special}, CALL(sigmoid(x[0])), MATH(math::map(x[0], math::sigmoid))},
       {"softplus", {special}, CALL(softplus(x[0])), MATH(math::map(x[0], math::softplus))},
       {"scale", {special}, CALL(x[0] * 2.0F), MATH(math::add(x[0], x[0]))}});
  const auto half_minus_three = [](double v) { return v / 2 - 3; };
  rows.insert(
      rows.end(),
      {{"square", {in({3, 19})}, CALL(x[0] * x[0]), MATH(math::zip(x[0], x[0], std::multiplies()))},
       {"double", {in({3, 19})}, CALL(x[0] + x[0]), MATH(math::add(x[0], x[0]))},
       {"sigmoid saturated", {in({90}, -120, 120)}, CALL(sigmoid(x[0])), MATH(math::map(x[0], math::sigmoid))},
       {"silu saturated", {in({90}, -120, 120)}, CALL(silu(x[0])), MATH(math::map(x[0], math::silu))},
       {"softplus saturated", {in({90}, -120, 120)}, CALL(softplus(x[0])), MATH(math::map(x[0], math::softplus))},
       {"affine to float32",
        {in({3, 19})},
        CALL(affine(x[0], 0.5F, -3, DType::kFloat32)),
        MATH(math::map(x[0], half_minus_three)),
        kFloat32Result},
       {"affine from uint8",
        {fixed({2, 5, 7, 3}, 0, 256, DType::kUInt8)},
        CALL(affine(x[0], 0.5F, -3, x.dtype)),
        MATH(math::map(x[0], half_minus_three))},
       {"affine from int32",
        {fixed({3, 19}, -9000, 9000, DType::kInt32)},
        CALL(affine(x[0], 0.5F, -3, x.dtype)),
        MATH(math::map(x[0], half_minus_three))}});
  return rows;
}

std::vector<Row> creation_rows() {
  std::vector<Row> rows;
  for (const Shape& shape : {Shape{}, Shape{3, 37}, Shape{2, 0}}) {
    add(rows, to_string(shape),
        {{"full", {}, CALL(full(shape, -2.5F, x.dtype)), MATH(math::filled(shape, -2.5))},
         {"zeros", {}, CALL(zeros(shape, x.dtype)), MATH(Array(shape))},
         {"constant",
          {in(shape)},
          CALL(constant(x[0].to_vector(), shape)),
          MATH(x[0]),
          {.result = DType::kFloat32, .has_gradient = false}},
         {"empty",
          {in(shape)},
          [=](const Operands& x) {
            Tensor result = empty(shape, x.dtype);
            result.copy_from(x[0]);
            return result;
          },
          MATH(x[0]),
          {.has_gradient = false}}});
  }
  rows.push_back({"uniform",
                  {},
                  [](const Operands& /*x*/) {
                    Random random(7);
                    return uniform({3, 19}, -1, 2, random);
                  },
                  [](const Point& /*x*/) {
                    Random random(7);
                    return math::map(Array({3, 19}), [&](double) { return random.uniform(-1, 2); });
                  },
                  kFloat32Result});
  return rows;
}

Tensor round_trip(const Tensor& x) { return to(to(x, test_device(0)), x.device()); }

std::vector<Row> layout_rows() {
  const Input block = in({2, 3, 5, 19});
  const auto truncate = [](double v) { return std::trunc(v); };
  std::vector<Row> rows = {
      {"slice channels", {block}, CALL(slice(x[0], -1, 1, 18)), MATH(math::slice(x[0], 3, 1, 18))},
      {"slice rows", {block}, CALL(slice(x[0], 1, 2, 3)), MATH(math::slice(x[0], 1, 2, 3))},
      {"slice everything", {block}, CALL(slice(x[0], 0, 0, 2)), MATH(x[0])},
      {"slice nothing", {block}, CALL(slice(x[0], 2, 5, 5)), MATH(math::slice(x[0], 2, 5, 5))},
      {"overlapping slices",
       {block},
       CALL(slice(x[0], 3, 0, 12) * slice(x[0], 3, 5, 17)),
       MATH(math::zip(math::slice(x[0], 3, 0, 12), math::slice(x[0], 3, 5, 17), std::multiplies()))},
      {"a slice and the whole",
       {block},
       CALL(slice(x[0], 3, 4, 5) + x[0]),
       MATH(math::add(math::slice(x[0], 3, 4, 5), x[0]))},
      {"permute", {block}, CALL(permute(x[0], {0, -1, 1, 2})), MATH(math::permute(x[0], {0, 3, 1, 2}))},
      {"permute six axes",
       {in({2, 3, 2, 3, 2, 3})},
       CALL(contiguous(permute(x[0], {5, 0, 3, 1, 4, 2}))),
       MATH(math::permute(x[0], {5, 0, 3, 1, 4, 2}))},
      {"permute empty", {in({0, 3})}, CALL(permute(x[0], {1, 0})), MATH(math::permute(x[0], {1, 0}))},
      {"reshape", {block}, CALL(reshape(x[0], {6, -1})), MATH(math::reshape(x[0], {6, 95}))},
      {"reshape to a scalar", {in({1, 1})}, CALL(reshape(x[0], {})), MATH(math::reshape(x[0], {}))},
      {"reshape empty", {in({0, 6})}, CALL(reshape(x[0], {2, 0, 3})), MATH(math::reshape(x[0], {2, 0, 3}))},
      {"contiguous", {block}, CALL(contiguous(x[0])), MATH(x[0])},
      {"concat channels",
       {in({2, 3, 5}), in({2, 3, 0}), in({2, 3, 17})},
       CALL(concat(x.inputs, -1)),
       MATH(math::concat(x.inputs, 2))},
      {"concat rows", {in({2, 3, 5}), in({2, 1, 5})}, CALL(concat(x.inputs, 1)), MATH(math::concat(x.inputs, 1))},
      {"concat one part", {block}, CALL(concat(x.inputs, 0)), MATH(x[0])},
      {"concat empty", {in({0, 3}), in({0, 2})}, CALL(concat(x.inputs, 1)), MATH(math::concat(x.inputs, 1))},
      {"concat one part twice", {block}, CALL(concat({x[0], x[0]}, 3)), MATH(math::concat({x[0], x[0]}, 3))},
      {"concat adjacent slices",
       {block},
       CALL(concat({slice(x[0], 3, 2, 7), slice(x[0], 3, 7, 18)}, 3)),
       MATH(math::slice(x[0], 3, 2, 18))},
      {"concat swapped slices",
       {block},
       CALL(concat({slice(x[0], 3, 7, 18), slice(x[0], 3, 2, 7)}, 3)),
       MATH(math::concat({math::slice(x[0], 3, 7, 18), math::slice(x[0], 3, 2, 7)}, 3))},
      {"cast to float32", {block}, CALL(cast(x[0], DType::kFloat32)), MATH(x[0]), kFloat32Result},
      {"cast from float32", {parameter({3, 19})}, CALL(cast(x[0], x.dtype)), MATH(x[0])},
      {"cast to int32",
       {in({3, 19}, -90, 90)},
       CALL(cast(x[0], DType::kInt32)),
       MATH(math::map(x[0], truncate)),
       {.result = DType::kInt32, .has_gradient = false}},
      {"cast to uint8",
       {in({3, 19}, 0, 250)},
       CALL(cast(x[0], DType::kUInt8)),
       MATH(math::map(x[0], truncate)),
       {.result = DType::kUInt8, .has_gradient = false}},
      {"to another device", {block}, CALL(round_trip(x[0])), MATH(x[0])},
      {"to another device, empty", {in({0, 3})}, CALL(round_trip(x[0])), MATH(x[0])}};
  for (const DType dtype : {DType::kUInt8, DType::kInt32}) {
    const Input whole = fixed({3, 19}, 0, 256, dtype);
    add(rows, std::string(to_string(dtype)),
        {{"concat", {whole, whole}, CALL(concat(x.inputs, 1)), MATH(math::concat(x.inputs, 1)), {.result = dtype}},
         {"to another device", {whole}, CALL(round_trip(x[0])), MATH(x[0]), {.result = dtype}}});
  }
  return rows;
}

std::vector<Row> reduction_rows() {
  std::vector<Row> rows;
  for (const Shape& shape : {Shape{}, Shape{37}, Shape{2, 3, 5, 7}, Shape{3, 0}, Shape{100003}, Shape{1031, 33}}) {
    add(rows, to_string(shape),
        {{"sum", {in(shape)}, CALL(sum(x[0])), MATH(math::sum(x[0])), kFloat32Result},
         {"mean", {in(shape)}, CALL(mean(x[0])), MATH(math::mean(x[0])), kFloat32Result}});
  }
  return rows;
}

std::vector<Row> matmul_rows() {
  std::vector<Row> rows;
  const std::array<int64_t, 3> sizes[] = {{1, 1, 1},   {2, 3, 2},    {5, 7, 3},      {1, 33, 17},  {17, 33, 1},
                                          {13, 1, 40}, {16, 16, 16}, {31, 65, 50},   {0, 3, 4},    {3, 0, 4},
                                          {3, 4, 0},   {7, 1100, 9}, {130, 290, 81}, {1500, 9, 24}};
  for (const auto& size : sizes) {
    const Shape a = {size[0], size[1]};
    const Shape b = {size[1], size[2]};
    add(rows, to_string(a) + " " + to_string(b),
        {{"matmul", {in(a), in(b)}, CALL(matmul(x[0], x[1])), MATH(math::matmul(x[0], x[1]))},
         {"linear",
          {in(a), parameter({b[1], b[0]})},
          CALL(matmul(x[0], permute(x[1], {1, 0}))),
          MATH(math::matmul(x[0], math::permute(x[1], {1, 0})))}});
  }
  rows.push_back({"gram matrix",
                  {in({19, 7})},
                  CALL(matmul(permute(x[0], {1, 0}), x[0])),
                  MATH(math::matmul(math::permute(x[0], {1, 0}), x[0]))});
  return rows;
}

Row max_pool_row(Input input, int size, int stride, int padding) {
  return {fmt::format("max_pool2d {} size {} stride {} padding {}", to_string(input.shape), size, stride, padding),
          {std::move(input)},
          CALL(max_pool2d(x[0], {size, stride, padding, x.into})),
          MATH(math::max_pool2d(x[0], x.origin[0], size, stride == 0 ? size : stride, padding)),
          {.takes_into = true}};
}

Row upsample_row(const Shape& shape, int factor) {
  return {fmt::format("upsample_nearest {} by {}", to_string(shape), factor),
          {in(shape)},
          CALL(upsample_nearest(x[0], factor, x.into)),
          MATH(math::upsample_nearest(x[0], factor)),
          {.takes_into = true}};
}

std::vector<Row> spatial_rows() {
  return {max_pool_row(in({2, 4, 6, 3}), 2, 0, 0),
          max_pool_row(in({1, 7, 5, 17}), 2, 0, 0),
          max_pool_row(in({2, 6, 7, 19}), 5, 1, 2),
          max_pool_row(in({1, 9, 8, 7}, -3, -1), 3, 2, 1),
          max_pool_row(in({1, 9, 10, 5}), 2, 3, 1),
          max_pool_row(in({1, 3, 3, 1}), 1, 1, 0),
          max_pool_row(in({1, 1, 2, 16}), 5, 1, 2),
          max_pool_row(in({1, 17, 18, 9}), 16, 1, 0),
          max_pool_row(in({1, 5, 4, 18}, 1, 1), 3, 1, 1),  // Every window is a tie.
          max_pool_row(with_nan_and_infinity({1, 4, 5, 18}), 2, 1, 0),
          max_pool_row(in({0, 4, 4, 3}), 2, 0, 0),
          max_pool_row(in({2, 20, 21, 40}), 3, 1, 1),
          upsample_row({2, 3, 5, 19}, 2),
          upsample_row({1, 2, 3, 7}, 3),
          upsample_row({1, 4, 1, 1}, 1),
          upsample_row({0, 2, 2, 3}, 2),
          upsample_row({2, 13, 10, 40}, 2)};
}

// The inputs are x, gamma, beta, the running mean, the running variance and, perhaps, the residual.
std::vector<Input> norm_inputs(const Input& x, bool residual = false) {
  const Shape channels = {x.shape[-1]};
  std::vector<Input> inputs = {x, parameter(channels, 0.5, 3), parameter(channels), fixed(channels, -0.5, 1),
                               fixed(channels, 0.1, 1)};
  if (residual) inputs.push_back(in(x.shape));
  return inputs;
}

Tensor norm(const Operands& x, const Tensor& input, const BatchNormOptions& options) {
  // Copies, as training moves them.
  return batch_norm(input, x[1], x[2], {x[3] * 1, x[4] * 1}, options);
}

Array norm(const Point& x, const Array& input, const BatchNormOptions& options) {
  const bool batch = options.training;
  Array normal = math::normalize(input, x[1], x[2], batch ? math::channel_mean(input) : x[3],
                                 batch ? math::channel_variance(input) : x[4], options.epsilon);
  switch (options.activation) {
    case Activation::kRelu:
      return math::map(normal, math::relu);
    case Activation::kRelu6:
      return math::map(normal, math::relu6);
    case Activation::kSilu:
      return math::map(normal, math::silu);
    default:
      return normal;
  }
}

Row norm_row(const std::string& name, const Input& input, const BatchNormOptions& options, bool residual = false,
             double tolerance = 1e-5) {
  return {fmt::format("batch_norm {} {}", to_string(input.shape), name),
          norm_inputs(input, residual),
          [=](const Operands& x) {
            BatchNormOptions all = options;
            all.into = x.into;
            if (residual) all.residual = x[5];
            return norm(x, x[0], all);
          },
          MATH(residual ? math::add(norm(x, x[0], options), x[5]) : norm(x, x[0], options)),
          {.takes_into = true, .tolerance = tolerance}};
}

Row moved_statistics_row(const Shape& shape) {
  constexpr float kMomentum = 0.25F;
  const auto blend = [](double running, double batch) { return running + kMomentum * (batch - running); };
  return {"moved statistics " + to_string(shape),
          norm_inputs(in(shape)),
          [=](const Operands& x) {
            const ChannelStatistics running = {x[3] * 1, x[4] * 1};
            batch_norm(x[0], x[1], x[2], running, {.momentum = kMomentum});
            return concat({running.mean, running.variance}, 0);
          },
          MATH(math::concat({math::zip(x[3], math::channel_mean(x[0]), blend),
                             math::zip(x[4], math::channel_variance(x[0], 1), blend)},
                            0)),
          {.result = DType::kFloat32, .has_gradient = false}};
}

std::vector<Row> batch_norm_rows() {
  const Input block = in({2, 3, 5, 19});
  const Input large = in({3, 21, 23, 24});
  const BatchNormOptions with_silu = {.epsilon = 1e-3F, .activation = Activation::kSilu};
  return {norm_row("plain", block, {}), norm_row("relu", block, {.activation = Activation::kRelu}),
          norm_row("relu6", block, {.activation = Activation::kRelu6}), norm_row("silu", block, with_silu),
          norm_row("silu and residual", block, with_silu, true), norm_row("residual", block, {}, true),
          norm_row("running", block, {.training = false}),
          norm_row("running, relu6 and residual", block, {.training = false, .activation = Activation::kRelu6}, true),
          norm_row("matrix", in({9, 40}), with_silu), norm_row("one channel", in({2, 4, 3, 1}), with_silu),
          norm_row("one row, running", in({1, 7}), {.training = false}),
          norm_row("empty", in({0, 3, 3, 5}), with_silu, true),
          norm_row("empty, running", in({0, 3, 3, 5}), {.training = false}),
          // The mean itself is only good to 4e-6 here, against a deviation of 0.6.
          norm_row("large mean", in({4, 5, 5, 7}, 99, 101), {}, false, 5e-5),
          norm_row("silu and residual", large, with_silu, true), moved_statistics_row(block.shape),
          moved_statistics_row({2, 7}), moved_statistics_row(large.shape)};
}

// Ops together, where results are recomputed for backward() and written side by side.
std::vector<Row> block_rows() {
  const BatchNormOptions with_silu = {.activation = Activation::kSilu};
  const Conv2dOptions same = {.padding = 1};
  const auto inputs = [](const Shape& weights) {
    std::vector<Input> all = norm_inputs(in({2, 5, 6, 8}));
    all.push_back(parameter(weights, -0.3, 0.3));
    return all;
  };
  const auto with = [=](const Tensor& residual, const Tensor& into) {
    return BatchNormOptions{.activation = Activation::kSilu, .residual = residual, .into = into};
  };
  const auto chain = [](int depth) { return RowOptions{.tolerance = 2e-5, .depth = depth}; };
  // In 16 bits, a GPU runs both convolutions and both norms in fused kernels.
  const auto between_norms = [=](int64_t channels, int stride) {
    const Conv2dOptions options = {.stride = stride, .padding = 1};
    std::vector<Input> all = norm_inputs(in({2, 5, 7, channels}));
    all.push_back(parameter({channels, 3, 3, channels}, -0.2, 0.2));
    return Row{
        fmt::format("convolutions after norms, {} channels, stride {}", channels, stride),
        all,
        CALL(conv2d(silu(norm(x, conv2d(norm(x, x[0], with_silu), x[5], {}, options), {})), x[5], {}, same)),
        MATH(math::conv2d(norm(x, math::conv2d(norm(x, x[0], with_silu), x[5], options), with_silu), x[5], same)),
        {.tolerance = 1e-4, .depth = 5}};
  };
  return {between_norms(8, 1),
          between_norms(24, 2),
          {"convolution of a recomputed result", inputs({5, 3, 3, 8}),
           CALL(conv2d(norm(x, x[0], with_silu), x[5], {}, same)),
           MATH(math::conv2d(norm(x, x[0], with_silu), x[5], same)), chain(2)},
          {"convolution of a recomputed slice", inputs({5, 3, 3, 3}),
           CALL(conv2d(slice(norm(x, x[0], with_silu), 3, 4, 7), x[5], {}, same)),
           MATH(math::conv2d(math::slice(norm(x, x[0], with_silu), 3, 4, 7), x[5], same)), chain(2)},
          {"product of recomputed results", norm_inputs(in({2, 5, 6, 8})),
           [=](const Operands& x) {
             const Tensor y = norm(x, x[0], with_silu);
             return sigmoid(y) * y;
           },
           MATH(math::map(norm(x, x[0], with_silu), math::silu)), chain(3)},
          {"two bottlenecks side by side", inputs({8, 1, 1, 24}),
           [=](const Operands& x) {
             const Tensor buffer = empty({2, 5, 6, 24}, x.dtype);
             std::vector<Tensor> parts = {norm(x, x[0], with({}, slice(buffer, 3, 0, 8)))};
             for (const int begin : {8, 16}) {
               const Tensor inner = conv2d(parts.back(), slice(x[5], 3, begin, begin + 8));
               parts.push_back(norm(x, inner, with(parts.back(), slice(buffer, 3, begin, begin + 8))));
             }
             return conv2d(concat(parts, 3), x[5]);
           },
           [=](const Point& x) {
             Arrays parts = {norm(x, x[0], with_silu)};
             for (const int begin : {8, 16}) {
               const Array inner = math::conv2d(parts.back(), math::slice(x[5], 3, begin, begin + 8), {});
               parts.push_back(math::add(norm(x, inner, with_silu), parts.back()));
             }
             return math::conv2d(math::concat(parts, 3), x[5], {});
           },
           chain(6)},
          {"upsampled and normalised side by side", inputs({8, 1, 1, 16}),
           [=](const Operands& x) {
             const Tensor buffer = empty({2, 10, 12, 16}, x.dtype);
             const Tensor left = upsample_nearest(norm(x, x[0], with_silu), 2, slice(buffer, 3, 0, 8));
             return conv2d(concat({left, norm(x, left, with({}, slice(buffer, 3, 8, 16)))}, 3), x[5]);
           },
           [=](const Point& x) {
             const Array left = math::upsample_nearest(norm(x, x[0], with_silu), 2);
             return math::conv2d(math::concat({left, norm(x, left, with_silu)}, 3), x[5], {});
           },
           chain(3)},
          {"pooling pyramid side by side",
           {in({1, 6, 5, 9}), parameter({4, 1, 1, 18})},
           [](const Operands& x) {
             const Tensor buffer = empty({1, 6, 5, 18}, x.dtype);
             const Tensor once = max_pool2d(x[0], {3, 1, 1, slice(buffer, 3, 0, 9)});
             return conv2d(concat({once, max_pool2d(once, {3, 1, 1, slice(buffer, 3, 9, 18)})}, 3), x[1]);
           },
           [](const Point& x) {
             const Array once = math::max_pool2d(x[0], x.origin[0], 3, 1, 1);
             const Array chooser = math::max_pool2d(x.origin[0], x.origin[0], 3, 1, 1);
             return math::conv2d(math::concat({once, math::max_pool2d(once, chooser, 3, 1, 1)}, 3), x[1], {});
           },
           chain(2)}};
}

}  // namespace

const std::vector<Row>& table() {
  static const std::vector<Row> rows = [] {
    std::vector<Row> all;
    for (const auto family : {array_rows, layer_rows, creation_rows, elementwise_rows, layout_rows, reduction_rows,
                              matmul_rows, compose_rows, convolution_rows, batch_norm_rows, spatial_rows, block_rows,
                              update_rows, vision_rows, multibox_rows, nms_rows, selection_rows, recurrence_rows}) {
      for (Row& row : family()) all.push_back(std::move(row));
    }
    return all;
  }();
  return rows;
}

}  // namespace berth::test
