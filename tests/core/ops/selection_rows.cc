// The ops that sort, scan, scatter, or move elements by their position, and indexing.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/indexing.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "tests/core/ops/selection_reference.h"
#include "tests/core/ops/table.h"

namespace berth::test {
namespace {

using math::Line;
using math::Position;

constexpr RowOptions kInt32 = {.result = DType::kInt32, .has_gradient = false};
constexpr RowOptions kInt64 = {.result = DType::kInt64, .has_gradient = false};

Input indices(const Shape& shape, double size, DType dtype = DType::kInt32) { return fixed(shape, 0, size, dtype); }

// Few different values, so that there are many ties and zeros.
Input steps(const Shape& shape, double step = 1) {
  Input input = {.shape = shape, .values = noise(0, shape.numel(), -3, 3)};
  for (float& value : input.values) value = static_cast<float>(std::trunc(value) * step);
  return input;
}

void add_sorting_rows(std::vector<Row>& rows) {
  struct Case {
    Input input;
    int axis;
    int64_t k;
    const char* note = "";
  };
  const Case cases[] = {{in({5, 13}), 1, 4},
                        {in({3, 59}), 1, 20},
                        {in({37, 2, 3}), 0, 1},
                        {in({2, 1301}), 1, 50},
                        {in({0, 5}), 1, 2},
                        {steps({2, 150}), 1, 17, " of ties"},
                        {with_nan_and_infinity({2, 99}), 1, 12, " of NaN and infinity"}};
  for (const Case& each : cases) {
    const int axis = each.axis;
    const int64_t k = each.k;
    const int64_t length = each.input.shape[axis];
    const auto add = [&](const char* name, auto call, auto reference, RowOptions options = {}) {
      rows.push_back({fmt::format("{} {} on axis {}{}", name, to_string(each.input.shape), axis, each.note),
                      {each.input},
                      call,
                      reference,
                      options});
    };
    const auto values = [axis](const Point& x, int64_t count, bool descending) {
      return math::gather(x[0], axis, math::sorted_positions(x.origin[0], axis, count, descending));
    };
    add("sort", CALL(sort(x[0], axis).values), MATH(values(x, length, false)));
    add("argsort descending", CALL(argsort(x[0], axis, true)), MATH(math::sorted_positions(x[0], axis, length, true)),
        kInt32);
    add("topk", CALL(topk(x[0], k, axis).values), MATH(values(x, k, true)));
    add("topk's smallest indices", CALL(topk(x[0], k, axis, false).indices),
        MATH(math::sorted_positions(x[0], axis, k, false)), kInt32);
  }
  for (const DType dtype : {DType::kUInt8, DType::kInt32, DType::kInt64}) {
    rows.push_back({fmt::format("sort of {}", to_string(dtype)),
                    {fixed({2, 70}, dtype == DType::kUInt8 ? 0 : -200, 200, dtype)},
                    CALL(sort(x[0]).values),
                    MATH(math::gather(x[0], 1, math::sorted_positions(x[0], 1, 70, false))),
                    {.result = dtype}});
  }
}

void add_scan_rows(std::vector<Row>& rows) {
  const auto running = [](const Array& x, int axis, auto combine) {
    return math::along(x, axis, x.shape[axis], [combine](Line line) {
      std::partial_sum(line.begin(), line.end(), line.begin(), combine);
      return line;
    });
  };
  const auto product = [](const Line& line) {
    return std::accumulate(line.begin(), line.end(), 1.0, std::multiplies());
  };
  const auto log_sum_exp = [](const Line& line) {
    return std::log(
        std::accumulate(line.begin(), line.end(), 0.0, [](double sum, double x) { return sum + std::exp(x); }));
  };
  for (const auto& pair : {std::pair{Shape{3, 59}, 1}, {{2, 37, 83}, 1}, {{5, 19}, 0}, {{2, 0, 3}, 0}}) {
    const int axis = pair.second;
    const std::string suffix = fmt::format(" {} on axis {}", to_string(pair.first), axis);
    const Input near_one = in(pair.first, 0.8, 1.25);
    rows.insert(
        rows.end(),
        {{"cumsum" + suffix, {in(pair.first)}, CALL(cumsum(x[0], axis)), MATH(running(x[0], axis, std::plus()))},
         {"cumprod" + suffix, {near_one}, CALL(cumprod(x[0], axis)), MATH(running(x[0], axis, std::multiplies()))},
         {"prod" + suffix, {near_one}, CALL(prod(x[0], axis)), MATH(math::fold(x[0], {axis}, false, product))},
         {"logsumexp" + suffix,
          {in(pair.first, -3, 9)},
          CALL(logsumexp(x[0], axis, true)),
          MATH(math::fold(x[0], {axis}, true, log_sum_exp))}});
  }
  const Input mask = fixed({3, 59}, 0, 2, DType::kUInt8);
  const auto is_any = [](const Line& line) { return std::ranges::count(line, 0) < std::ssize(line); };
  const auto is_all = [](const Line& line) { return std::ranges::count(line, 0) == 0; };
  const RowOptions gives_mask = {.result = DType::kUInt8, .has_gradient = false};
  rows.insert(
      rows.end(),
      {{"cumsum in pieces", {in({9001})}, CALL(cumsum(x[0], -1)), MATH(running(x[0], 0, std::plus()))},
       {"cumsum of a mask", {mask}, CALL(cumsum(x[0], 1)), MATH(running(x[0], 1, std::plus())), kInt64},
       {"cumprod of zeros", {steps({19, 5}, 0.75)}, CALL(cumprod(x[0], 1)), MATH(running(x[0], 1, std::multiplies()))},
       {"prod of zeros", {steps({19, 3}, 0.75)}, CALL(prod(x[0], 1, true)), MATH(math::fold(x[0], {1}, true, product))},
       {"prod of all",
        {in({3, 19}, 0.8, 1.25)},
        CALL(prod(x[0])),
        MATH(math::fold(x[0], {0, 1}, false, product)),
        {.result = DType::kFloat32}},
       {"prod of nothing", {in({2, 0})}, CALL(prod(x[0], 1)), MATH(math::filled({2}, 1))},
       {"prod of int32",
        {fixed({5, 19}, -4, 4, DType::kInt32)},
        CALL(prod(x[0], 0)),
        MATH(math::fold(x[0], {0}, false, product)),
        kInt64},
       {"logsumexp over two axes",
        {in({3, 4, 19}, 90, 120)},
        CALL(logsumexp(x[0], {0, -1})),
        MATH(math::fold(x[0], {0, 2}, false, log_sum_exp))},
       {"logsumexp of NaN and infinity",
        {with_nan_and_infinity({30, 3})},
        CALL(logsumexp(x[0], 1)),
        MATH(math::fold(x[0], {1}, false, log_sum_exp))},
       {"any", {mask}, CALL(any(x[0], 0)), MATH(math::fold(x[0], {0}, false, is_any)), gives_mask},
       {"all", {steps({3, 59})}, CALL(all(x[0], 0, true)), MATH(math::fold(x[0], {0}, true, is_all)), gives_mask},
       {"all of nothing", {in({0})}, CALL(all(x[0])), MATH(math::filled({}, 1)), gives_mask}});
}

void add_scatter_rows(std::vector<Row>& rows) {
  const Input block = in({2, 5, 19});
  for (const auto& pair : {std::pair{2, Shape{2, 5, 43}}, {1, {2, 40, 19}}, {1, {1, 3, 11}}, {0, {0, 5, 19}}}) {
    const int axis = pair.first;
    const Shape shape = pair.second;
    const std::string suffix = fmt::format(" {} on axis {}", to_string(shape), axis);
    const std::vector<Input> inputs = {block, in({2, 41, 43}),
                                       indices(shape, static_cast<double>(block.shape[axis]), DType::kInt64)};
    rows.push_back({"scatter_add" + suffix, inputs, CALL(scatter_add(x[0], axis, x[2], x[1])),
                    MATH(math::scatter(x[0], axis, x[2], x[1], true))});
    // PyTorch gives a gradient also to the values that are written over, and finite differences do not.
    rows.push_back({"scatter" + suffix,
                    {block, {.shape = {2, 41, 43}, .differentiable = false}, inputs[2]},
                    CALL(scatter(x[0], axis, x[2], x[1])),
                    MATH(math::scatter(x[0], axis, x[2], x[1], false))});
  }
  const auto by_rows = [](const Point& x) {
    const Array spread = math::add(math::reshape(x[2], {x[2].size(), 1}), Array(x[1].shape));
    return math::scatter(x[0], 0, spread, x[1], true);
  };
  const auto one_hot_of = [](const Point& x) {
    return math::tabulate({3, 7, 19}, [&](const Position& at) { return x[0][at[0] * 7 + at[1]] == at[2]; });
  };
  rows.insert(
      rows.end(),
      {{"scatter without repeats",
        {block, in({2, 5, 1}), indices({2, 5, 1}, 19)},
        CALL(scatter(x[0], -1, x[2], x[1])),
        MATH(math::scatter(x[0], 2, x[2], x[1], false))},
       {"scatter a number",
        {block, indices({2, 5, 4}, 19)},
        CALL(scatter(x[0], 2, x[1], -2)),
        MATH(math::scatter(x[0], 2, x[1], math::filled({2, 5, 4}, -2), false))},
       {"scatter_add by broadcast indices",
        {in({3, 19}), in({50, 19}), indices({50}, 3)},
        CALL(scatter_add(x[0], 0, broadcast_to(unsqueeze(x[2], 1), {50, 19}), x[1])),
        by_rows},
       {"scatter_add as a histogram",
        {fixed({3}, 0, 9, DType::kInt32), indices({3500}, 3)},
        CALL(scatter_add(x[0], 0, x[1], 1)),
        MATH(math::scatter(x[0], 0, x[1], math::filled({3500}, 1), true)),
        kInt32},
       {"index_add", {in({7, 75}), in({9, 75}), indices({9}, 7)}, CALL(index_add(x[0], 0, x[2], x[1])), by_rows},
       {"index_add of long runs",
        {in({2, 8}), in({2500, 8}), indices({2500}, 2)},
        CALL(index_add(x[0], 0, x[2], x[1])),
        by_rows},
       {"one_hot", {indices({3, 7}, 19, DType::kInt64)}, CALL(one_hot(x[0], 19, x.dtype)), one_hot_of}});
}

// A reference that moves along one axis: result[i] = x[source(i)].
template <class Source>
Array moved(const Array& x, int axis, int64_t size, const Source& source) {
  return math::index_select(x, axis, math::tabulate({size}, [&](const Position& at) { return source(at[0]); }));
}

void add_moving_rows(std::vector<Row>& rows) {
  const Input block = in({2, 5, 83});
  const auto flipped = [](const Array& x, int axis) {
    return moved(x, axis, x.shape[axis], [&](int64_t i) { return x.shape[axis] - 1 - i; });
  };
  const auto triangle = [](const Array& x, int64_t diagonal, int sign) {
    return math::tabulate(x.shape, [&](const Position& at) {
      return sign * (at[-1] - at[-2] - diagonal) >= 0 ? math::element(x, at) : 0;
    });
  };
  const auto reflected = [](int64_t i) { return 4 - std::abs(4 - std::abs(i - 1)); };
  const Input wide_integers = fixed({5, 19}, -99, 99, DType::kInt64);
  rows.insert(
      rows.end(),
      {{"flip the last axis", {block}, CALL(flip(x[0], -1)), MATH(flipped(x[0], 2))},
       {"flip two axes", {block}, CALL(flip(x[0], {2, 0})), MATH(flipped(flipped(x[0], 0), 2))},
       {"flip of int64", {wide_integers}, CALL(flip(x[0], 1)), MATH(flipped(x[0], 1)), kInt64},
       {"roll", {block}, CALL(roll(x[0], 7, 1)), MATH(moved(x[0], 1, 5, [](int64_t i) { return (i + 3) % 5; }))},
       {"roll back",
        {block},
        CALL(roll(x[0], -9, -1)),
        MATH(moved(x[0], 2, 83, [](int64_t i) { return (i + 9) % 83; }))},
       {"tril", {in({2, 21, 83})}, CALL(tril(x[0], 55)), MATH(triangle(x[0], 55, -1))},
       {"triu", {in({37, 19})}, CALL(triu(x[0], -3)), MATH(triangle(x[0], -3, 1))},
       {"tril of NaN and infinity", {with_nan_and_infinity({19, 19})}, CALL(tril(x[0])), MATH(triangle(x[0], 0, -1))},
       {"triu of int64", {wide_integers}, CALL(triu(x[0], 1)), MATH(triangle(x[0], 1, 1)), kInt64},
       {"pad by reflecting",
        {block},
        CALL(pad(x[0], 1, 4, 2, PadMode::kReflect)),
        MATH(moved(x[0], 1, 11, [](int64_t i) { return 4 - std::abs(4 - std::abs(i - 4)); })),
        {.depth = 2}},
       {"pad two axes by reflecting",
        {in({5, 5, 3})},
        CALL(pad(x[0], {1, 0}, 1, 2, PadMode::kReflect)),
        MATH(moved(moved(x[0], 0, 8, reflected), 1, 8, reflected)),
        {.depth = 3}},
       {"pad by replicating",
        {block},
        CALL(pad(x[0], -1, 3, 0, PadMode::kReplicate)),
        MATH(moved(x[0], 2, 86, [](int64_t i) { return std::max<int64_t>(i - 3, 0); })),
        {.depth = 2}},
       {"pad in a circle",
        {block},
        CALL(pad(x[0], 1, 1, 5, PadMode::kCircular)),
        MATH(moved(x[0], 1, 11, [](int64_t i) { return (i + 4) % 5; })),
        {.depth = 2}},
       {"clone", {block}, CALL(x[0].clone()), MATH(x[0])},
       {"arange with a step",
        {},
        CALL(arange(70, -9, -2, x.dtype)),
        MATH(math::tabulate({40}, [](const Position& at) { return 70 - 2 * at[0]; }))},
       {"linspace", {}, CALL(linspace(-1, 2, 83, x.dtype)), MATH(math::tabulate({83}, [](const Position& at) {
          return -1 + 3.0 * at[0] / 82;
        }))}});
}

void add_subscript_rows(std::vector<Row>& rows) {
  const Input block = in({4, 5, 19});
  const auto wrapped = [](double index, int64_t size) {
    return static_cast<int64_t>(index < 0 ? index + size : index);
  };
  const Input down = fixed({3, 1}, -4, 4, DType::kInt64);
  const Input across = fixed({7}, -19, 19, DType::kInt32);
  const auto masked_rows = [](const Array& mask) {
    Array found;
    for (int64_t i = 0; i < mask.size(); ++i) {
      if (mask[i] != 0) found.values.push_back(static_cast<double>(i));
    }
    found.shape = {found.size()};
    return found;
  };
  // x[0][down, :, across] += x[1], or with = where no position repeats.
  const auto put = [wrapped](const Point& x, bool add) {
    Array y = x[0];
    for (int64_t i = 0; i < x[2].size(); ++i) {
      for (int64_t j = 0; j < x[3].size(); ++j) {
        for (int64_t middle = 0; middle < 5; ++middle) {
          double& element = y[(wrapped(x[2][i], 4) * 5 + middle) * 19 + wrapped(x[3][j], 19)];
          element = (add ? element : 0) + x[1][j * 5 + middle];
        }
      }
    }
    return y;
  };
  const auto listed = [](const Shape& shape, std::vector<float> values) {
    return Input{.shape = shape, .dtype = DType::kInt32, .differentiable = false, .values = std::move(values)};
  };
  const auto changed = [](const Tensor& x, const auto& change) {
    Tensor y = x.clone();
    change(y);
    return y;
  };
  const auto with_row = [](const Array& x, const Array& row) {
    return math::concat({math::slice(x, 1, 0, 2), row, math::slice(x, 1, 3, 5)}, 1);
  };
  rows.insert(
      rows.end(),
      {{"index by numbers and slices",
        {block},
        CALL(x[0][{-1, kNewAxis, kEllipsis, Slice(-17, 99, 3)}]),
        MATH(math::tabulate({1, 5, 6},
                            [&](const Position& at) {
                              return math::element(x[0], {3, at[1], 2 + 3 * at[2]});
                            }))},
       {"index by a tensor",
        {block, across},
        CALL(x[0][{Slice(1), 2, x[1]}]),
        MATH(math::tabulate({3, 7},
                            [&](const Position& at) {
                              return math::element(x[0], {at[0] + 1, 2, wrapped(x[1][at[1]], 19)});
                            }))},
       {"index by tensors apart",
        {block, down, across},
        CALL(x[0][{x[1], Slice(), x[2]}]),
        MATH(math::tabulate({3, 7, 5},
                            [&](const Position& at) {
                              return math::element(x[0], {wrapped(x[1][at[0]], 4), at[2], wrapped(x[2][at[1]], 19)});
                            }))},
       {"index by a mask",
        {block, fixed({4, 5}, 0, 2, DType::kUInt8)},
        CALL(x[0][cast(x[1], DType::kBool)]),
        MATH(math::index_select(math::reshape(x[0], {20, 19}), 0, masked_rows(x[1])))},
       {"index_put accumulating",
        {block, in({7, 5}), down, across},
        CALL(index_put(x[0], {x[2], Slice(), x[3]}, x[1], true)),
        MATH(put(x, true))},
       {"index_put",
        {block, in({3, 5}), listed({2, 1}, {-1, 1}), listed({3}, {7, 0, -2})},
        CALL(index_put(x[0], {x[2], Slice(), x[3]}, x[1])),
        MATH(put(x, false))},
       {"index_put under a mask",
        {in({4, 19}), fixed({4}, 0, 2, DType::kUInt8)},
        CALL(index_put(x[0], {x[1]}, 3)),
        MATH(math::zip(x[0], math::reshape(x[1], {4, 1}),
                       [](double value, double holds) { return holds != 0 ? 3 : value; }))},
       {"masked_fill",
        {block, fixed({5, 19}, 0, 2, DType::kUInt8)},
        CALL(masked_fill(x[0], x[1], -2)),
        MATH(math::zip(x[0], x[1], [](double value, double holds) { return holds != 0 ? -2 : value; }))},
       {"assign to a slice",
        {block, in({19})},
        CALL(changed(x[0],
                     [&](const Tensor& y) {
                       y[{Slice(), 2}] = x[1];
                     })),
        MATH(with_row(x[0], math::add(x[1], Array({4, 1, 19}))))},
       {"multiply a slice in place",
        {block, in({19})},
        CALL(changed(x[0],
                     [&](const Tensor& y) {
                       y[{Slice(), 2}] *= x[1];
                     })),
        MATH(with_row(x[0], math::zip(math::slice(x[0], 1, 2, 3), x[1], std::multiplies())))},
       {"arithmetic in place",
        {block, in({19}, 0.5, 2)},
        CALL(changed(x[0], [&](const Tensor& y) { ((y += x[1]) *= y) /= x[1]; })),
        MATH(math::zip(x[0], x[1], [](double a, double b) { return (a + b) * (a + b) / b; })),
        {.depth = 3}}});
}

void add_einsum_rows(std::vector<Row>& rows) {
  struct Case {
    const char* equation;
    std::vector<Shape> shapes;
    const char* spelled = equation;  // With letters alone, and a result.
  };
  const Case cases[] = {{"bij,bjk->bik", {{2, 5, 7}, {2, 7, 19}}},
                        {"bqhd,bkhd->bhqk", {{2, 5, 3, 8}, {2, 7, 3, 8}}},
                        {"abcd,cde->eba", {{2, 3, 4, 5}, {4, 5, 6}}},
                        {"ij,ij->i", {{5, 19}, {5, 19}}},
                        {"ij,jk,k->i", {{5, 7}, {7, 19}, {19}}},
                        {"ijk,j->", {{3, 5, 7}, {5}}},
                        {"j, i", {{19}, {5}}, "j,i->ij"},
                        {"...ii->...i", {{2, 5, 5}}, "aii->ai"},
                        {"...ij,...jk", {{2, 1, 3, 5}, {4, 5, 7}}, "abij,bjk->abik"}};
  for (const Case& each : cases) {
    std::vector<Input> inputs;
    inputs.reserve(each.shapes.size());
    for (const Shape& shape : each.shapes) inputs.push_back(in(shape));
    rows.push_back({std::string("einsum ") + each.equation,
                    inputs,
                    CALL(einsum(each.equation, x.inputs)),
                    MATH(math::einsum(each.spelled, x.inputs)),
                    {.depth = 3}});
  }
}

void add_image_rows(std::vector<Row>& rows) {
  const auto shuffled = [](const Point& x) {
    return math::tabulate({2, 6, 10, 19}, [&](const Position& at) {
      return math::element(x[0], {at[0], at[1] / 2, at[2] / 2, at[3] * 4 + at[1] % 2 * 2 + at[2] % 2});
    });
  };
  const auto unshuffled = [](const Point& x) {
    return math::tabulate({2, 2, 1, 45}, [&](const Position& at) {
      return math::element(x[0], {at[0], at[1] * 3 + at[3] % 9 / 3, at[2] * 3 + at[3] % 3, at[3] / 9});
    });
  };
  rows.push_back({"pixel_shuffle", {in({2, 3, 5, 76})}, CALL(pixel_shuffle(x[0], 2)), shuffled});
  rows.push_back(
      {"pixel_shuffle undone", {in({1, 2, 3, 4 * 83})}, CALL(pixel_unshuffle(pixel_shuffle(x[0], 2), 2)), MATH(x[0])});
  rows.push_back({"pixel_unshuffle", {in({2, 6, 3, 5})}, CALL(pixel_unshuffle(x[0], 3)), unshuffled});

  using Options = GridSampleOptions;
  const std::pair<const char*, Options> cases[] = {
      {"zeros", {}},
      {"border aligned", {.padding = Options::kBorder, .align_corners = true}},
      {"reflection", {.padding = Options::kReflection}},
      {"reflection aligned", {.padding = Options::kReflection, .align_corners = true}},
      {"nearest", {.mode = Options::kNearest}}};
  for (const auto& each : cases) {
    const Options options = each.second;
    const Input grid = parameter({2, 3, 13, 2}, -1.7, 1.7);
    rows.push_back({std::string("grid_sample ") + each.first,
                    {in({2, 5, 4, options.align_corners ? 3 : 19}), grid},
                    CALL(grid_sample(x[0], x[1], options)),
                    MATH(math::grid_sample(x[0], x[1], options))});
  }
}

}  // namespace

std::vector<Row> selection_rows() {
  std::vector<Row> rows;
  for (const auto add : {add_sorting_rows, add_scan_rows, add_scatter_rows, add_moving_rows, add_subscript_rows,
                         add_einsum_rows, add_image_rows}) {
    add(rows);
  }
  return rows;
}

}  // namespace berth::test
