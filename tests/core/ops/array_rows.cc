// The ops that NumPy has too.
#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/indexing.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "berth/core/ops/reduction.h"
#include "tests/core/ops/layer_reference.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

constexpr RowOptions kMask = {.result = DType::kUInt8, .has_gradient = false};
constexpr RowOptions kIntegers = {.result = DType::kInt32, .has_gradient = false};

// Few different values, so that there are many ties.
Input steps(const Shape& shape, uint32_t stream = 0) {
  Input input = {.shape = shape, .values = noise(stream, shape.numel(), -3, 3)};
  for (float& value : input.values) value = std::trunc(value);
  return input;
}

void add_unary_rows(std::vector<Row>& rows) {
  struct Case {
    const char* name;
    Tensor (*call)(const Tensor&);
    double (*reference)(double);
    double low = -6;
    double high = 8;
  };
#define OF(...) [](const Tensor& x) { return __VA_ARGS__; }
#define IS(...) [](double x) -> double { return __VA_ARGS__; }
  const Case cases[] = {
      {"abs", abs, IS(std::abs(x))},
      {"exp", exp, IS(std::exp(x))},
      {"log", log, IS(std::log(x)), 0.05},
      {"sqrt", sqrt, IS(std::sqrt(x)), 0.05},
      {"pow 3", OF(pow(x, 3)), IS(x * x * x)},
      {"pow -1.5", OF(pow(x, -1.5F)), IS(std::pow(x, -1.5)), 0.5},
      {"pow 0.3", OF(pow(x, 0.3F)), IS(std::pow(x, 0.3F)), 0.05},
      {"pow 0", OF(pow(x, 0)), IS(std::pow(x, 0))},
      {"clamp", OF(clamp(x, -1, 2.5F)), IS(std::clamp(x, -1.0, 2.5))},
      {"leaky_relu", OF(leaky_relu(x, 0.25F)), IS(x > 0 ? x : x / 4)},
      {"elu", OF(elu(x, 1.5F)), IS(x > 0 ? x : 1.5 * std::expm1(x))},
      {"elu near zero", OF(elu(x)), IS(x > 0 ? x : std::expm1(x)), -1e-3, 1e-4},
      {"gelu", gelu, IS(x * std::erfc(-x / std::sqrt(2)) / 2), -4, 3},
      {"gelu_tanh", gelu_tanh, IS(x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2), -4, 3},
      {"tanh", tanh, IS(std::tanh(x)), -3, 3},
      {"tanh near zero", tanh, IS(std::tanh(x)), -1e-3, 1e-3},
      {"hardsigmoid", hardsigmoid, IS(math::relu6(x + 3) / 6)},
      {"hardswish", hardswish, IS(x * math::relu6(x + 3) / 6)},
      {"sin", sin, IS(std::sin(x))},
      {"cos", cos, IS(std::cos(x))},
      {"sin near zero", sin, IS(std::sin(x)), -1e-3, 1e-3},
      {"atan", atan, IS(std::atan(x)), -3, 4},
      {"erf", erf, IS(std::erf(x)), -2, 3},
      {"erf near zero", erf, IS(std::erf(x)), -1e-3, 1e-3},
      {"log1p", log1p, IS(std::log1p(x)), -0.9},
      {"log1p near zero", log1p, IS(std::log1p(x)), -1e-3, 1e-3},
      {"expm1", expm1, IS(std::expm1(x)), -2, 1},
      {"expm1 near zero", expm1, IS(std::expm1(x)), -1e-3, 1e-3},
      {"rsqrt", rsqrt, IS(1 / std::sqrt(x)), 0.05},
      {"floor", floor, IS(std::floor(x))},
      {"ceil", ceil, IS(std::ceil(x))},
      {"round", round, IS(std::nearbyint(x))},
      {"trunc", trunc, IS(std::trunc(x))},
      {"sign", sign, IS((x > 0) - (x < 0))},
      {"negate", OF(-x), IS(-x)},
      {"number minus", OF(2 - x), IS(2 - x)},
      {"minus number", OF(x - 0.5), IS(x - 0.5)},
      {"number over", OF(3 / x), IS(3 / x), 0.5},
      {"over number", OF(x / 3.0F), IS(x / 3)},
      {"maximum with a number", OF(maximum(x, 1)), IS(std::max(x, 1.0))}};
  // A gelu's minus infinity times zero is left out: PyTorch gives NaN for it.
  const std::string_view special[] = {"abs",   "exp",   "log",  "sqrt",  "pow 3", "pow 0", "clamp", "leaky_relu",
                                      "elu",   "tanh",  "sin",  "cos",   "atan",  "erf",   "log1p", "expm1",
                                      "rsqrt", "floor", "ceil", "round", "trunc", "sign"};
  for (const Case& each : cases) {
    Row row{
        each.name, {in({2, 59}, each.low, each.high)}, CALL(each.call(x[0])), MATH(math::map(x[0], each.reference))};
    rows.push_back(row);
    if (std::count(std::begin(special), std::end(special), row.name) == 0) continue;
    row.name += " of NaN and infinity";
    row.inputs = {with_nan_and_infinity({79})};
    rows.push_back(row);
  }
  const Input odd = with_nan_and_infinity({79});
  const Input halves = {.shape = {8}, .differentiable = false, .values = {-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3, 4096}};
  const RowOptions exact = {.result = DType::kFloat32, .tolerance = 0};
  rows.insert(rows.end(),
              {{"isnan", {odd}, CALL(isnan(x[0])), MATH(math::map(x[0], IS(std::isnan(x)))), kMask},
               {"isinf", {odd}, CALL(isinf(x[0])), MATH(math::map(x[0], IS(std::isinf(x)))), kMask},
               {"isfinite", {odd}, CALL(isfinite(x[0])), MATH(math::map(x[0], IS(std::isfinite(x)))), kMask},
               {"round of halves", {halves}, CALL(round(x[0])), MATH(math::map(x[0], IS(std::nearbyint(x))))},
               {"floor around 2^23",
                {fixed({79}, -1e7, 2e7)},
                CALL(floor(x[0])),
                MATH(math::map(x[0], IS(std::floor(x)))),
                exact},
               {"cos far from zero",
                {fixed({179}, -5e4, 9e4)},
                CALL(cos(x[0])),
                MATH(math::map(x[0], IS(std::cos(x)))),
                {.result = DType::kFloat32, .tolerance = 2e-7}}});
}

void add_binary_rows(std::vector<Row>& rows) {
  struct Case {
    const char* name;
    Tensor (*call)(Operand, Operand);
    std::function<double(double, double)> reference;
  };
  const auto add = [&rows](const Case& each, const char* suffix, const std::vector<Input>& inputs, RowOptions options) {
    rows.push_back({each.name + std::string(suffix), inputs, CALL(each.call(x[0], x[1])),
                    MATH(math::zip(x[0], x[1], each.reference)), options});
  };
  const Input special = with_nan_and_infinity({79});
  const std::vector<Input> specials = {
      special, {.shape = {4, 1}, .differentiable = false, .values = {NAN, INFINITY, 1, -INFINITY}}};
  const std::vector<Input> integers = {fixed({2, 59}, -4, 4, DType::kInt32), fixed({59}, -4, 4, DType::kInt32)};
  const std::vector<Input> mixed = {integers[0], fixed({2, 1}, 1, 4, DType::kUInt8)};
  const auto extreme = [](int sign) {
    return [sign](double a, double b) { return std::isnan(a) || sign * a > sign * b ? a : b; };
  };

  const Case comparisons[] = {
      {"equal", operator==, std::equal_to()}, {"not_equal", operator!=, std::not_equal_to()},
      {"less", operator<, std::less()},       {"less_equal", operator<=, std::less_equal()},
      {"greater", operator>, std::greater()}, {"greater_equal", operator>=, std::greater_equal()}};
  for (const Case& each : comparisons) {
    add(each, "", {steps({2, 59}), steps({59}, 1)}, kMask);
    add(each, " of NaN and infinity", specials, kMask);
    add(each, " of int32", integers, kMask);
  }
  add(comparisons[0], " of int32 and uint8", mixed, kMask);
  for (const Case& each : {Case{"maximum", maximum, extreme(1)}, Case{"minimum", minimum, extreme(-1)}}) {
    add(each, "", {in({2, 59}), in({59})}, {});
    add(each, " of NaN and infinity", specials, {});
    add(each, " of int32", integers, kIntegers);
  }
  add({"add", operator+, std::plus()}, " of int32 and uint8", mixed, kIntegers);
  add({"subtract", operator-, std::minus()}, " of int32", integers, kIntegers);
  add({"multiply", operator*, std::multiplies()}, " of int32", integers, kIntegers);
  add({"divide", operator/, std::divides()}, " of integers", mixed, {.result = DType::kFloat32});
  add({"multiply", operator*, std::multiplies()}, " by a mask", {in({2, 59}), fixed({59}, 0, 2, DType::kUInt8)}, {});
  add({"add", operator+, std::plus()}, " to a float32 scalar", {parameter({}), in({2, 59})}, {});

  const std::vector<Input> wide = {fixed({2, 83}, -4, 4, DType::kInt64), fixed({83}, -4, 4, DType::kInt32)};
  add(comparisons[3], " of int64", wide, kMask);
  add({"multiply", operator*, std::multiplies()}, " of int64", wide, {.result = DType::kInt64});
  add({"multiply", operator*, std::multiplies()}, " by int64", {in({83}), wide[0]}, {});

  const auto angle = [](double y, double x) { return std::atan2(y, x); };
  const std::vector<float> edges = {0, -0.0F, 1, -1, INFINITY, -INFINITY, NAN};
  rows.push_back(
      {"atan2", {in({2, 59}, -2, 3), in({59}, -2, 3)}, CALL(atan2(x[0], x[1])), MATH(math::zip(x[0], x[1], angle))});
  rows.push_back({"atan2 of zeros and infinity",
                  {{.shape = {7, 1}, .differentiable = false, .values = edges},
                   {.shape = {7}, .differentiable = false, .values = edges}},
                  CALL(atan2(x[0], x[1])),
                  MATH(math::zip(x[0], x[1], angle))});

  const auto divergence = [](double x, double t) { return t == 0 ? 0 : t * (std::log(t) - x); };
  const auto of_logarithms = [](double x, double t) { return std::exp(t) * (t - x); };
  const RowOptions loss = {.result = DType::kFloat32};
  rows.insert(rows.end(), {{"kl_div by batch",
                            {in({4, 19}, -4, 0), in({4, 19}, 0.05, 1)},
                            CALL(kl_div(x[0], x[1], {.reduction = KlDivOptions::kBatchMean})),
                            MATH(math::map(math::sum(math::zip(x[0], x[1], divergence)), IS(x / 4))),
                            loss},
                           {"kl_div of zeros",
                            {in({4, 19}, -4, 0), fixed({4, 19}, 0, 2, DType::kUInt8)},
                            CALL(kl_div(x[0], x[1])),
                            MATH(math::mean(math::zip(x[0], x[1], divergence))),
                            loss},
                           {"kl_div of logarithms",
                            {in({4, 19}, -4, 0), in({4, 19}, -4, 0)},
                            CALL(kl_div(x[0], x[1], {.reduction = KlDivOptions::kNone, .log_target = true})),
                            MATH(math::zip(x[0], x[1], of_logarithms)),
                            loss}});

  const Input mask = fixed({2, 59}, 0, 2, DType::kUInt8);
  const auto where_true = [](const Array& condition, const Array& a, const Array& b) {
    return math::add(math::zip(condition, a, [](double holds, double value) { return holds != 0 ? value : 0; }),
                     math::zip(condition, b, [](double holds, double value) { return holds != 0 ? 0 : value; }));
  };
  // Central differences across a tie give each side half.
  rows.insert(
      rows.end(),
      {{"maximum of ties",
        {steps({59}), steps({59}, 1)},
        CALL(maximum(x[0], x[1])),
        MATH(math::zip(x[0], x[1], extreme(1)))},
       {"logical_and",
        {mask, steps({59})},
        CALL(logical_and(x[0], x[1])),
        MATH(math::zip(x[0], x[1], std::logical_and())),
        kMask},
       {"logical_or",
        {mask, steps({59})},
        CALL(logical_or(x[0], x[1])),
        MATH(math::zip(x[0], x[1], std::logical_or())),
        kMask},
       {"logical_not", {mask}, CALL(logical_not(x[0])), MATH(math::map(x[0], std::logical_not())), kMask},
       {"where", {in({3, 1, 59}), in({2, 1}), mask}, CALL(where(x[2], x[0], x[1])), MATH(where_true(x[2], x[0], x[1]))},
       {"where else a number",
        {with_nan_and_infinity({59}), mask},
        CALL(where(x[1], x[0], -2)),
        MATH(where_true(x[1], x[0], math::filled({}, -2)))},
       {"where of int32",
        {integers[0], integers[1], mask},
        CALL(where(x[2], x[0], x[1])),
        MATH(where_true(x[2], x[0], x[1])),
        kIntegers}});
}

void add_reduction_rows(std::vector<Row>& rows) {
  struct Case {
    Input input;
    Shape axes;
    bool keep = false;
    const char* note = "";
  };
  const Shape block = {3, 4, 1, 5, 19};
  const Case cases[] = {{in({3, 59}), {1}},
                        {in({5, 59}), {0}, true},
                        {in(block), {0, 3}},
                        {in(block), {1, 2, 4}, true},
                        {in({2, 3}), {}},
                        {in({2, 0, 3}), {0}},
                        {in({4200, 3}), {0}},
                        {in({2, 9001}), {1}},
                        {steps({7, 59}), {0}, false, " of ties"},
                        {steps({7, 59}), {1}, true, " of ties"},
                        {with_nan_and_infinity({9, 41}), {0}, false, " of NaN and infinity"},
                        {with_nan_and_infinity({30, 21}), {1}, false, " of NaN and infinity"}};
  for (const Case& each : cases) {
    const Shape axes = each.axes;
    const bool keep = each.keep;
    Shape given;  // In another order, and from the end.
    for (int i = axes.rank() - 1; i >= 0; --i) given.push_back(axes[i] - each.input.shape.rank());
    const auto add = [&](const char* name, auto call, auto reference, RowOptions options = {}) {
      rows.push_back({fmt::format("{} {} over {}{}", name, to_string(each.input.shape), to_string(axes), each.note),
                      {each.input},
                      call,
                      reference,
                      options});
    };
    add("sum", CALL(sum(x[0], given, keep)), MATH(math::fold(x[0], axes, keep, math::total)));
    add("max", CALL(max(x[0], given, keep)), MATH(math::extreme(x[0], x.origin[0], axes, keep, 1)));
    if (axes.rank() == 1) {
      for (const int sign : {1, -1}) {
        const auto position = [sign](const math::Line& line) { return math::position_of_extreme(line, sign); };
        add(sign > 0 ? "argmax" : "argmin", CALL((sign > 0 ? argmax : argmin)(x[0], static_cast<int>(given[0]), keep)),
            MATH(math::fold(x[0], axes, keep, position)), kIntegers);
      }
    }
    if (each.input.shape.numel() > 5000 || axes.rank() == 0) continue;
    const auto unbiased = [](const math::Line& line) { return math::variance(line, 1); };
    add("mean", CALL(mean(x[0], given, keep)), MATH(math::fold(x[0], axes, keep, math::average)));
    add("min", CALL(min(x[0], given, keep)), MATH(math::extreme(x[0], x.origin[0], axes, keep, -1)));
    add("var", CALL(var(x[0], given, keep)), MATH(math::fold(x[0], axes, keep, unbiased)));
  }
  const auto biased = [](const math::Line& line) { return math::variance(line, 0); };
  const Input mask = fixed({3, 59}, 0, 2, DType::kUInt8);
  rows.insert(
      rows.end(),
      {{"mean of nothing",
        {in({2, 0, 3})},
        CALL(mean(x[0], 1)),
        MATH(math::filled({2, 3}, NAN)),
        {.has_gradient = false}},
       {"sum of nothing", {in({2, 3, 0})}, CALL(sum(x[0], {0, 2})), MATH(Array({3}))},
       {"var with a large mean",
        {in({3, 59}, 99, 101)},
        CALL(var(x[0], 1, false, 0)),
        MATH(math::fold(x[0], {1}, false, biased)),
        {.tolerance = 2e-5}},
       {"max of all", {in(block)}, CALL(max(x[0])), MATH(math::extreme(x[0], x.origin[0], {0, 1, 2, 3, 4}, false, 1))},
       {"min of all", {in({59})}, CALL(min(x[0])), MATH(math::extreme(x[0], x.origin[0], {0}, false, -1))},
       {"sum of a mask", {mask}, CALL(sum(x[0], 1)), MATH(math::fold(x[0], {1}, false, math::total)), kIntegers},
       {"sum of int32",
        {fixed({70, 3, 2}, -99, 99, DType::kInt32)},
        CALL(sum(x[0], {0, 2})),
        MATH(math::fold(x[0], {0, 2}, false, math::total)),
        kIntegers},
       {"mean of a mask", {mask}, CALL(mean(x[0])), MATH(math::mean(x[0])), {.result = DType::kFloat32}}});
}

void add_product_rows(std::vector<Row>& rows) {
  const std::pair<Shape, Shape> batches[] = {{{3, 5, 7}, {3, 7, 19}},
                                             {{2, 3, 4, 6}, {6, 9}},
                                             {{4, 6}, {2, 3, 6, 5}},
                                             {{2, 1, 4, 6}, {3, 6, 5}},
                                             {{2, 1, 2, 1, 2, 3}, {1, 2, 1, 3, 3, 2}},
                                             {{0, 4, 6}, {1, 6, 5}},
                                             {{2, 4, 0}, {2, 0, 5}},
                                             {{11, 1, 1}, {11, 1, 3}},
                                             {{5, 1, 8}, {5, 8, 70}},
                                             {{2, 3, 107}, {2, 107, 545}},
                                             {{1, 43, 75}, {75, 2}},
                                             {{9, 40, 34}, {9, 34, 50}}};
  for (const auto& pair : batches) {
    rows.push_back({"matmul " + to_string(pair.first) + " " + to_string(pair.second),
                    {in(pair.first), in(pair.second)},
                    CALL(matmul(x[0], x[1])),
                    MATH(math::batched_matmul(x[0], x[1]))});
  }
  const auto as = [](const Array& a, const Shape& left, const Array& b, const Shape& right, const Shape& result) {
    return math::reshape(math::batched_matmul(math::reshape(a, left), math::reshape(b, right)), result);
  };
  rows.insert(rows.end(), {{"matmul of vectors",
                            {in({19}), in({19})},
                            CALL(matmul(x[0], x[1])),
                            MATH(as(x[0], {1, 19}, x[1], {19, 1}, {}))},
                           {"matmul by a vector",
                            {in({2, 3, 19}), in({19})},
                            CALL(matmul(x[0], x[1])),
                            MATH(as(x[0], {6, 19}, x[1], {19, 1}, {2, 3}))},
                           {"matmul of a vector",
                            {in({19}), parameter({2, 19, 3})},
                            CALL(matmul(x[0], x[1])),
                            MATH(as(x[0], {1, 19}, x[1], {2, 19, 3}, {2, 3}))}});
  for (const Shape& shape : {Shape{7}, Shape{2, 5, 7}, Shape{0, 7}, Shape{3, 0}, Shape{2, 70, 66}, Shape{2, 75}}) {
    const int64_t count = shape.numel() == 0 ? shape[0] : shape.numel() / shape[-1];
    Shape result = shape;
    result[-1] = 19;
    rows.push_back(
        {"linear with bias " + to_string(shape),
         {in(shape), parameter({19, shape[-1]}), parameter({19})},
         CALL(linear(x[0], x[1], x[2])),
         MATH(math::add(as(x[0], {count, shape[-1]}, math::permute(x[1], {1, 0}), {shape[-1], 19}, result), x[2]))});
  }
}

void add_rearranging_rows(std::vector<Row>& rows) {
  const Input block = in({2, 3, 5, 19});
  const auto indices = [](const Shape& shape, double size) { return fixed(shape, 0, size, DType::kInt32); };
  for (const auto& [axis, shape] :
       {std::pair{3, Shape{2, 3, 5, 43}}, {1, {2, 7, 5, 19}}, {2, {1, 2, 9, 11}}, {0, {0, 3, 5, 19}}}) {
    rows.push_back({fmt::format("gather {} on axis {}", to_string(shape), axis),
                    {block, indices(shape, block.shape[axis])},
                    [axis = axis](const Operands& x) { return gather(x[0], axis - 4, x[1]); },
                    [axis = axis](const Point& x) { return math::gather(x[0], axis, x[1]); }});
  }
  for (const auto& [axis, shape] : {std::pair{3, Shape{43}}, {0, {5}}, {1, {2, 4}}, {2, {}}, {1, {0}}}) {
    rows.push_back({fmt::format("index_select {} on axis {}", to_string(shape), axis),
                    {block, indices(shape, block.shape[axis])},
                    [axis = axis](const Operands& x) { return index_select(x[0], axis, x[1]); },
                    [axis = axis](const Point& x) { return math::index_select(x[0], axis, x[1]); }});
  }
  const auto padded_table = [](const Point& x) {
    return math::concat({math::slice(x[0], 0, 0, 5), math::slice(x.origin[0], 0, 5, 6), math::slice(x[0], 0, 6, 7)}, 0);
  };
  const auto counting = [](const Point& /*x*/) {
    return math::map(Array({59}), [next = 0](double) mutable { return next++; });
  };
  rows.insert(
      rows.end(),
      {{"embedding",
        {in({11, 75}), fixed({3, 9}, 0, 11, DType::kUInt8)},
        CALL(embedding(x[1], x[0])),
        MATH(math::index_select(x[0], 0, x[1]))},
       {"embedding with padding",
        {in({7, 19}), indices({40}, 7)},
        CALL(embedding(x[1], x[0], -2)),
        MATH(math::index_select(padded_table(x), 0, x[1]))},
       {"gather of int32",
        {fixed({3, 19}, -9, 9, DType::kInt32), indices({3, 43}, 19)},
        CALL(gather(x[0], 1, x[1])),
        MATH(math::gather(x[0], 1, x[1])),
        kIntegers},
       {"transpose", {block}, CALL(transpose(x[0], -1, 1)), MATH(math::permute(x[0], {0, 3, 2, 1}))},
       {"transpose in tiles",
        {in({2, 75, 91})},
        CALL(contiguous(transpose(x[0], 1, 2))),
        MATH(math::permute(x[0], {0, 2, 1}))},
       {"unsqueeze", {block}, CALL(unsqueeze(x[0], -2)), MATH(math::reshape(x[0], {2, 3, 5, 1, 19}))},
       {"squeeze", {in({3, 1, 19})}, CALL(squeeze(x[0], 1)), MATH(math::reshape(x[0], {3, 19}))},
       {"select", {block}, CALL(select(x[0], -2, -1)), MATH(math::reshape(math::slice(x[0], 2, 4, 5), {2, 3, 19}))},
       {"split", {block}, CALL(split(x[0], 3, 8).back()), MATH(math::slice(x[0], 3, 16, 19))},
       {"flatten", {block}, CALL(flatten(x[0], 1)), MATH(math::reshape(x[0], {2, 285}))},
       {"broadcast_to", {in({3, 1})}, CALL(broadcast_to(x[0], {2, 3, 19})), MATH(math::add(x[0], Array({2, 3, 19})))},
       {"stack",
        {in({3, 19}), in({3, 19})},
        CALL(stack(x.inputs, -2)),
        MATH(math::reshape(math::concat(x.inputs, 1), {3, 2, 19}))},
       {"pad",
        {in({3, 19})},
        CALL(pad(x[0], -1, 2, 1, 4)),
        MATH(math::concat({math::filled({3, 2}, 4), x[0], math::filled({3, 1}, 4)}, 1))},
       {"ones", {}, CALL(ones({59}, x.dtype)), MATH(math::filled({59}, 1))},
       {"arange", {}, CALL(arange(59, x.dtype)), counting}});
}

}  // namespace

std::vector<Row> array_rows() {
  std::vector<Row> rows;
  for (const auto add : {add_unary_rows, add_binary_rows, add_reduction_rows, add_product_rows, add_rearranging_rows})
    add(rows);
  return rows;
}

}  // namespace berth::test
