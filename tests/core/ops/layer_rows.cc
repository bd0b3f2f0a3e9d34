// The ops behind layers and losses.
#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/dropout.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/normalization.h"
#include "berth/core/ops/softmax.h"
#include "berth/placement/scope.h"
#include "tests/core/ops/layer_reference.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

constexpr RowOptions kLoss = {.result = DType::kFloat32};
constexpr const char* kReductionNames[] = {"mean", "sum", "none"};

Array times(const Array& a, const Array& b) { return math::zip(a, b, std::multiplies()); }

// What dropout multiplies by in its first draw from seed 5. The CPU's choice is the standard for every device.
Array dropout_factors(const Shape& shape, float probability) {
  const DeviceScope on("cpu");
  const std::vector<float> factors = dropout(ones(shape), probability, make_random_state(5)).to_vector();
  Array result(shape);
  for (int64_t i = 0; i < result.size(); ++i) result[i] = factors[i] == 0 ? 0 : 1 / (1.0 - probability);
  return result;
}

void add_softmax_rows(std::vector<Row>& rows) {
  Input masked = {.shape = {4, 59}, .differentiable = false, .values = noise(0, 4 * 59, -3, 3)};
  for (size_t i = 0; i < 4 * 59; ++i)
    masked.values[i] = i % 3 == 0 || i < 59 ? -INFINITY : i == 70 ? NAN : masked.values[i];
  const std::pair<Input, int> cases[] = {{in({3, 59}, -3, 3), -1},  {in({2, 5, 7}, -3, 3), 1}, {in({300, 3}, -3, 3), 1},
                                         {in({2, 4200}, -3, 3), 1}, {in({5, 104}, -3, 3), 1},  {in({0, 3}), 1},
                                         {in({3, 0}), 1},           {in({3, 19}, 95, 100), 1}, {masked, 1}};
  for (const auto& each : cases) {
    const std::string name = fmt::format("softmax {} on axis {}", to_string(each.first.shape), each.second);
    const int axis = each.second;
    rows.push_back({name, {each.first}, CALL(softmax(x[0], axis)), MATH(math::softmax(x[0], axis)), {.depth = 2}});
    // The gradient starts from the rounded logarithms.
    rows.push_back({"log_" + name,
                    {each.first},
                    CALL(log_softmax(x[0], axis)),
                    MATH(math::log_softmax(x[0], axis)),
                    {.depth = 2}});
  }
  for (const float probability : {0.0F, 0.3F, 1.0F}) {
    rows.push_back({fmt::format("dropout {}", probability),
                    {in({3, 59})},
                    CALL(dropout(x[0], probability, make_random_state(5))),
                    MATH(times(x[0], dropout_factors({3, 59}, probability)))});
  }
}

Array repeat_heads(const Array& x, int64_t times) {
  if (times == 1) return x;
  Shape shape = x.shape;
  shape[-3] *= times;
  Array result(shape);
  const int64_t head = shape[-2] * shape[-1];
  for (int64_t i = 0; i < result.size(); ++i) result[i] = x[i / head / times * head + i % head];
  return result;
}

Row attention_row(const std::string& name, const Shape& q, int64_t keys, const AttentionOptions& options,
                  const std::optional<Input>& mask = std::nullopt, int64_t group = 1) {
  Shape k = q;
  k[-2] = keys;
  if (group > 1) k[-3] /= group;
  Shape v = k;
  v[-1] = 9;
  std::vector<Input> inputs = {in(q, -1, 1), in(k, -1, 1), in(v)};
  if (mask) inputs.push_back(*mask);
  const auto call = [=](const Operands& x) {
    AttentionOptions all = options;
    if (mask) all.mask = x[3];
    all.random_state = make_random_state(5);
    return attention(x[0], x[1], x[2], all);
  };
  const auto reference = [=](const Point& x) {
    Array added = mask ? x[3] : Array(Shape{});
    if (mask && mask->dtype == DType::kUInt8)
      added = math::map(added, [](double allowed) { return std::log(allowed); });
    Array weights =
        math::attention_weights(x[0], repeat_heads(x[1], group), added, options.scale.value_or(1 / std::sqrt(q[-1])),
                                options.causal, options.offset);
    if (options.dropout > 0) weights = times(weights, dropout_factors(weights.shape, options.dropout));
    return math::batched_matmul(weights, repeat_heads(x[2], group));
  };
  return {"attention " + name, inputs, call, reference, {.depth = 2}};
}

void add_attention_rows(std::vector<Row>& rows) {
  const Shape heads = {2, 3, 5, 8};
  rows.insert(rows.end(),
              {attention_row("plain", heads, 11, {}), attention_row("causal", heads, 11, {.causal = true}),
               attention_row("causal with few keys", {7, 4}, 3, {.causal = true, .scale = 2}),
               attention_row("causal in blocks", {2, 131, 6}, 133, {.causal = true}),
               attention_row("after a cache", heads, 11, {.causal = true, .offset = 6}),
               attention_row("after a cache in blocks", {1, 1, 67, 5}, 140, {.causal = true, .offset = 70}),
               attention_row("grouped", {2, 4, 5, 8}, 11, {}, {}, 2),
               attention_row("grouped, of one query", {2, 6, 1, 8}, 11, {.causal = true, .offset = 10}, {}, 3),
               attention_row("grouped and causal", {2, 2, 17, 4}, 19, {.causal = true, .offset = 2}, {}, 2),
               attention_row("grouped and biased", {2, 1, 4, 5, 8}, 3, {}, in({4, 5, 3}, -2, 2), 2),
               attention_row("with a negative scale", heads, 11, {.scale = -0.5F}),
               // Some queries are left with no key.
               attention_row("masked", heads, 3, {}, fixed({2, 1, 5, 3}, 0, 1.7, DType::kUInt8)),
               attention_row("biased", heads, 11, {}, in({3, 5, 11}, -2, 2)),
               attention_row("biased and causal", {2, 5, 8}, 5, {.causal = true}, parameter({5})),
               attention_row("with dropout", heads, 11, {.dropout = 0.3F}), attention_row("without keys", heads, 0, {}),
               attention_row("without queries", {2, 0, 8}, 3, {})});
}

// Divides each run of `width` values by the root of its mean square.
Array over_rms(Array x, int64_t width, double epsilon) {
  for (int64_t first = 0; first < x.size(); first += width) {
    double squares = 0;
    for (int64_t i = first; i < first + width; ++i) squares += x[i] * x[i];
    for (int64_t i = first; i < first + width; ++i) x[i] /= std::sqrt(squares / static_cast<double>(width) + epsilon);
  }
  return x;
}

void add_norm_rows(std::vector<Row>& rows) {
  constexpr float kEpsilon = 1e-3F;
  const auto affine_inputs = [](const Input& x, const Shape& shape) {
    return std::vector<Input>{x, parameter(shape, 0.5, 3), parameter(shape)};
  };
  const auto scaled = [](const Array& normal, const Point& x) { return math::add(times(normal, x[1]), x[2]); };
  const auto by_rows = [](const Array& x, int64_t width) {
    return math::reshape(math::group_norm(math::reshape(x, {x.size() / width, 1, width}), 1, kEpsilon), x.shape);
  };
  for (const auto& each : {std::pair{Shape{2, 3, 59}, Shape{59}},
                           {{300, 5}, {5}},
                           {{2, 3, 19}, {3, 19}},
                           {{0, 7}, {7}},
                           {{5, 104}, {104}},
                           {{2, 4200}, {4200}}}) {
    rows.push_back({"layer_norm " + to_string(each.first) + " " + to_string(each.second),
                    affine_inputs(in(each.first), each.second), CALL(layer_norm(x[0], x[1], x[2], kEpsilon)),
                    MATH(scaled(by_rows(x[0], each.second.numel()), x))});
    rows.push_back({"rms_norm " + to_string(each.first) + " " + to_string(each.second),
                    {in(each.first), parameter(each.second, 0.5, 3)},
                    CALL(rms_norm(x[0], x[1], kEpsilon)),
                    MATH(times(over_rms(x[0], each.second.numel(), kEpsilon), x[1]))});
  }
  for (const auto& each :
       {std::pair{Shape{2, 3, 5, 42}, 6}, {{3, 19}, 1}, {{2, 9, 8, 5}, 5}, {{0, 3, 4}, 2}, {{2, 23, 21, 16}, 2}}) {
    rows.push_back({fmt::format("group_norm {} in {}", to_string(each.first), each.second),
                    affine_inputs(in(each.first), {each.first[-1]}),
                    CALL(group_norm(x[0], each.second, x[1], x[2], kEpsilon)),
                    MATH(scaled(math::group_norm(x[0], each.second, kEpsilon), x))});
  }
  // The mean itself is only good to 4e-6 here, against a deviation of 0.6.
  const Input large_mean = in({2, 7, 12}, 99, 101);
  rows.insert(rows.end(), {{"layer_norm alone, large mean",
                            {large_mean},
                            CALL(layer_norm(x[0], {}, {}, kEpsilon)),
                            MATH(by_rows(x[0], 12)),
                            {.tolerance = 5e-5}},
                           {"group_norm alone, large mean",
                            {large_mean},
                            CALL(group_norm(x[0], 3, {}, {}, kEpsilon)),
                            MATH(math::group_norm(x[0], 3, kEpsilon)),
                            {.tolerance = 5e-5}}});
}

Row cross_entropy_row(const std::string& name, const Shape& shape, const Input& targets,
                      const CrossEntropyOptions& options, bool weighted = false) {
  return {"cross_entropy " + name,
          {in(shape, -3, 3), targets, fixed({shape[-1]}, weighted ? 0.5 : 1, weighted ? 2 : 1)},
          [=](const Operands& x) {
            CrossEntropyOptions all = options;
            if (weighted) all.weights = x[2];
            return cross_entropy(x[0], x[1], all);
          },
          MATH(math::cross_entropy(x[0], x[1], x[2], options)),
          kLoss};
}

void add_loss_rows(std::vector<Row>& rows) {
  const auto classes = [](const Shape& shape, double count) { return fixed(shape, 0, count, DType::kInt32); };
  const auto entropy = [](double p, double t) { return -t * std::log(p) - (1 - t) * std::log1p(-p); };
  const auto smooth = [](double a, double b) {
    return std::abs(a - b) < 0.5 ? (a - b) * (a - b) : std::abs(a - b) - 0.25;
  };
  const Shape shape = {2, 59};
  const Input chances = in(shape, 0.02, 0.98);
  for (const Reduction reduction : {Reduction::kMean, Reduction::kSum, Reduction::kNone}) {
    const std::string suffix = kReductionNames[static_cast<int>(reduction)];
    const auto add = [&](const char* name, const Input& predictions, auto call,
                         const std::function<double(double, double)>& loss) {
      rows.push_back({fmt::format("{} {}", name, suffix),
                      {predictions, chances},
                      call,
                      MATH(math::reduced(math::zip(x[0], x[1], loss), reduction)),
                      kLoss});
    };
    add("mse_loss", in(shape), CALL(mse_loss(x[0], x[1], reduction)),
        [](double a, double b) { return (a - b) * (a - b); });
    add("l1_loss", in(shape), CALL(l1_loss(x[0], x[1], reduction)), [](double a, double b) { return std::abs(a - b); });
    add("smooth_l1_loss", in(shape), CALL(smooth_l1_loss(x[0], x[1], reduction, 0.5F)), smooth);
    add("binary_cross_entropy", chances, CALL(binary_cross_entropy(x[0], x[1], reduction)), entropy);
    add("binary_cross_entropy_with_logits", in(shape, -6, 6),
        CALL(binary_cross_entropy_with_logits(x[0], x[1], reduction)),
        [=](double logit, double t) { return entropy(math::sigmoid(logit), t); });
    const CrossEntropyOptions all = {.ignore_index = 1, .label_smoothing = 0.125F, .reduction = reduction};
    rows.push_back(cross_entropy_row(suffix, {5, 59}, classes({5}, 59), {.reduction = reduction}));
    rows.push_back(cross_entropy_row("with every option, " + suffix, {3, 7, 5}, classes({3, 7}, 5), all, true));
    rows.push_back(cross_entropy_row("of probabilities, " + suffix, {3, 19}, in({3, 19}, 0, 0.1), all, true));
  }
  const auto weighted_entropy = [](const Point& x) {
    const Array positive = math::zip(x[0], x[1], [](double logit, double t) { return t * math::softplus(-logit); });
    const Array negative =
        math::zip(x[0], x[1], [](double logit, double t) { return (1 - t) * math::softplus(logit); });
    return math::mean(math::add(times(positive, x[2]), negative));
  };
  Row ignored = cross_entropy_row("with all ignored", {3, 5}, fixed({3}, -100, -100, DType::kInt32), {});
  ignored.options.has_gradient = false;
  rows.insert(rows.end(), {ignored,
                           cross_entropy_row("smoothed", {3, 4200}, classes({3}, 4200), {.label_smoothing = 0.125F}),
                           cross_entropy_row("of one sample", {19}, fixed({}, 0, 19, DType::kUInt8), {}),
                           cross_entropy_row("of nothing", {0, 3}, classes({0}, 3), {.reduction = Reduction::kSum}),
                           {"binary_cross_entropy_with_logits weighted",
                            {in(shape, -6, 6), chances, fixed({59}, 0.5, 3)},
                            CALL(binary_cross_entropy_with_logits(x[0], x[1], Reduction::kMean, x[2])),
                            weighted_entropy,
                            {.result = DType::kFloat32, .depth = 2}},
                           {"binary_cross_entropy of certainties",
                            {{.shape = {4}, .values = {0, 0, 1, 1}}, {.shape = {4}, .values = {0, 1, 0, 1}}},
                            CALL(binary_cross_entropy(x[0], x[1], Reduction::kNone)),
                            MATH(math::zip(x[0], x[1], [](double p, double t) { return p == t ? 0 : 100; })),
                            {.result = DType::kFloat32, .has_gradient = false}}});
}

void add_image_rows(std::vector<Row>& rows) {
  const Input image = in({2, 7, 6, 11});
  const std::pair<const char*, AvgPoolOptions> windows[] = {
      {"by 2", {}},
      {"padded", {{3, 2}, {2, 1}, 1}},
      {"overhanging", {3, {3, 2}, {0, 1}, true}},
      {"overhanging, without the padding", {{2, 4}, 3, 1, true, false}}};
  for (const auto& each : windows) {
    const AvgPoolOptions avg = each.second;
    const MaxPoolOptions max = {avg.size, avg.stride, avg.padding, {}, avg.ceil_mode};
    rows.push_back({fmt::format("avg_pool2d {}", each.first),
                    {image},
                    CALL(avg_pool2d(x[0], avg)),
                    MATH(math::avg_pool2d(x[0], avg))});
    rows.push_back({fmt::format("max_pool2d {}", each.first),
                    {image},
                    CALL(max_pool2d(x[0], max)),
                    MATH(math::max_pool2d(x[0], max))});
  }
  const char* const modes[] = {"nearest", "bilinear", "corners"};
  for (const auto& each : {std::pair{image, Size2(3, 13)},
                           {image, 1},
                           {in({1, 1, 2, 43}), {3, 5}},
                           {in({1, 3, 2, 64}), {2, 3}},
                           {in({0, 3, 3, 2}), 2}}) {
    const Size2 size = each.second;
    const std::string name = fmt::format("{} to {}x{}", to_string(each.first.shape), size.height, size.width);
    rows.push_back({"adaptive_avg_pool2d " + name,
                    {each.first},
                    CALL(adaptive_avg_pool2d(x[0], size)),
                    MATH(math::adaptive_avg_pool2d(x[0], size))});
    for (const auto mode : {Interpolation::kNearest, Interpolation::kBilinear, Interpolation::kBilinearAlignCorners}) {
      rows.push_back({fmt::format("resize {} {}", modes[static_cast<int>(mode)], name),
                      {each.first},
                      CALL(resize(x[0], size, mode)),
                      MATH(math::resize(x[0], size, mode))});
    }
  }
  const auto add = [&rows](const char* name, const Shape& shape, const Shape& weights, const Conv2dOptions& options,
                           Size2 extra) {
    rows.push_back({fmt::format("conv_transpose2d {}", name),
                    {in(shape), parameter(weights), parameter({weights[3] * options.groups})},
                    CALL(conv_transpose2d(x[0], x[1], x[2], options, extra)),
                    MATH(math::add(math::conv_transpose2d(x[0], x[1], options, extra), x[2]))});
  };
  add("doubling", {2, 3, 4, 5}, {5, 4, 4, 19}, {.stride = 2, .padding = 1}, 0);
  add("pointwise", {2, 3, 4, 5}, {5, 1, 1, 7}, {}, 0);
  add("with every option", {1, 4, 3, 6}, {6, 3, 2, 2}, {{3, 1}, {1, 0}, {1, 3}, 2}, 2);
  add("of nothing", {0, 3, 4, 5}, {5, 2, 2, 3}, {.stride = 2}, 0);
}

}  // namespace

std::vector<Row> layer_rows() {
  std::vector<Row> rows;
  for (const auto add : {add_softmax_rows, add_attention_rows, add_norm_rows, add_loss_rows, add_image_rows}) add(rows);
  return rows;
}

}  // namespace berth::test
