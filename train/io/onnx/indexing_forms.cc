// The ONNX forms of the ops that sort, scatter, or move elements by their position.
#include "berth/core/ops/layout.h"
#include "berth/core/ops/spatial.h"
#include "train/io/onnx/converter.h"

namespace berth::onnx {
namespace {

Value integer(Graph& g, int64_t value) { return g.node("Squeeze", {g.ints({value})}); }

// Int64: the positions along an axis of `x`.
Value positions_along(Graph& g, const Value& x, int64_t axis) {
  return g.node("Range", {integer(g, 0), g.node("Squeeze", {g.length(x, axis)}), integer(g, 1)});
}

// For int64 indices, and a size of int64 [1].
Value from_start(Graph& g, const Value& indices, const Value& size) {
  return g.node("Where", {g.node("Less", {indices, integer(g, 0)}), g.node("Add", {indices, g.node("Squeeze", {size})}),
                          indices});
}

// ONNX's operators take few of the small dtypes.
DType widened(DType dtype) { return is_mask(dtype) ? DType::kInt32 : dtype; }

void set_narrowed(Converter& c, const Value& y, const Order& order) {
  const DType dtype = c.result().dtype;
  c.set_result(is_mask(dtype) ? c.graph().cast(y, element_type(dtype)) : y, order);
}

void require_opset_16(Converter& c) {
  if (c.graph().opset() < 16) c.refuse("it has no ONNX form below operator set 16; ask for that one or a later one");
}

// For a scatter's node.
Attributes adding_if(Converter& c, bool add, Attributes attributes = {}) {
  if (!add) return attributes;
  require_opset_16(c);
  attributes["reduction"] = std::string("add");
  return attributes;
}

void top_k(Converter& c) {
  const Order order = c.order(0);
  const int64_t axis = c.integers(0, 1)[0];
  Graph& g = c.graph();
  const Value positions = g.new_name("positions");
  const Value values =
      g.node("TopK", {c.input(0, order, widened(c.info(0).dtype)), c.length(c.result_size(static_cast<int>(axis)))},
             {{"axis", position_of(order, axis)}, {"largest", c.integers(1, 1)[0]}}, {g.new_name("values"), positions});
  set_narrowed(c, values, order);
  c.set_result(g.cast(positions, kInt32), order, 1);
}

void cumsum(Converter& c) {
  const Order order = c.order(0);
  const Value axis = integer(c.graph(), position_of(order, c.integers(0, 1)[0]));
  c.set_result(c.graph().node("CumSum", {c.input(0, order, c.result().dtype), axis}), order);
}

void flip(Converter& c) {
  const Order order = c.order(0);
  Graph& g = c.graph();
  Value x = c.input(0, order);
  for (const int64_t axis : c.integers(0, static_cast<int>(c.op().numbers.size()))) {
    x = g.node("Slice", {x, g.ints({-1}), g.ints({INT64_MIN}), g.ints({position_of(order, axis)}), g.ints({-1})});
  }
  c.set_result(x, order);
}

void roll(Converter& c) {
  const Order order = c.order(0);
  const int64_t axis = position_of(order, c.integers(1, 1)[0]);
  Graph& g = c.graph();
  const Value x = c.input(0, order);
  const Value moved = g.node("Sub", {positions_along(g, x, axis), c.length(c.size_argument(0))});
  c.set_result(g.node("Gather", {x, g.node("Mod", {moved, g.length(x, axis)})}, {{"axis", axis}}), order);
}

// `comparison` of a column with the diagonal's tells whether it is kept.
Form triangle(const char* comparison) {
  return [comparison](Converter& c) {
    const Order order = plain_order(c.result().shape.rank());
    const DType dtype = widened(c.result().dtype);
    Graph& g = c.graph();
    const Value x = c.input(0, order, dtype);
    const Value rows = g.node("Unsqueeze", {positions_along(g, x, order.rank() - 2), g.ints({1})});
    const Value kept = g.node(
        comparison, {positions_along(g, x, order.rank() - 1), g.node("Add", {rows, c.length(c.size_argument(0))})});
    set_narrowed(c, g.node("Where", {kept, x, g.cast(g.scalar(0), element_type(dtype))}), order);
  };
}

void one_hot(Converter& c) {
  Graph& g = c.graph();
  const Value indices = c.input(0, plain_order(c.info(0).shape.rank()), DType::kInt64);
  const Value classes =
      g.node("Range", {integer(g, 0), g.node("Squeeze", {c.length(c.size_argument(0))}), integer(g, 1)});
  const Value matches = g.node("Equal", {g.node("Unsqueeze", {indices, g.ints({-1})}), classes});
  c.set_result(g.cast(matches, element_type(c.result().dtype)), plain_order(c.result().shape.rank()));
}

// The inputs are x, the indices and the source.
void scatter(Converter& c) {
  const Order order = plain_order(c.result().shape.rank());
  Graph& g = c.graph();
  const Value indices = c.input(1, order, DType::kInt64);
  const Value source = g.node("Expand", {c.plain(2), g.node("Shape", {indices})});
  c.set_result(g.node("ScatterElements", {c.plain(0), indices, source},
                      adding_if(c, c.op().name == "scatter_add", {{"axis", c.integers(0, 1)[0]}})),
               order);
}

void index_add(Converter& c) {
  const Order order = plain_order(c.result().shape.rank());
  const int64_t axis = position_of(order, c.integers(0, 1)[0]);
  Graph& g = c.graph();
  Ints along(order.rank(), 1);
  along[axis] = -1;
  const Value line = g.reshape(c.input(1, plain_order(c.info(1).shape.rank()), DType::kInt64), along);
  const Value indices = g.node("Expand", {line, g.node("Shape", {c.plain(2)})});
  c.set_result(g.node("ScatterElements", {c.plain(0), indices, c.plain(2)}, adding_if(c, true, {{"axis", axis}})),
               order);
}

void index(Converter& c) {
  const Order order = c.order(0);
  Graph& g = c.graph();
  c.set_result(g.cast(from_start(g, c.input(0, order, DType::kInt64), c.length(c.size_argument(0))), kInt32), order);
}

// The inputs are x, the values and then the indices.
void index_put(Converter& c) {
  const int count = c.input_count() - 2;
  bool has_form = count > 0;
  for (int i = 2; i < c.input_count(); ++i) has_form = has_form && c.has(i) && !is_mask(c.info(i).dtype);
  if (!has_form) c.refuse("it has an ONNX form only for integer tensors as indices");

  Graph& g = c.graph();
  const Value x = c.plain(0);
  std::vector<Value> indices(count);
  Value broadcast;
  for (int i = 0; i < count; ++i) {
    indices[i] = from_start(g, c.input(i + 2, plain_order(c.info(i + 2).shape.rank()), DType::kInt64), g.length(x, i));
    broadcast = i == 0 ? indices[i] : g.node("Add", {broadcast, indices[i]});
  }
  const Value shape = g.node("Shape", {broadcast});
  for (Value& each : indices) each = g.node("Unsqueeze", {g.node("Expand", {each, shape}), g.ints({-1})});
  const Value whole =
      g.node("Concat", {shape, g.slice(g.node("Shape", {x}), 0, count, Shape::kMaxRank)}, {{"axis", 0}});
  c.set_result(
      g.node("ScatterND", {x, g.node("Concat", indices, {{"axis", -1}}), g.node("Expand", {c.plain(1), whole})},
             adding_if(c, c.number(0) != 0)),
      plain_order(c.result().shape.rank()));
}

void grid_sample(Converter& c) {
  require_opset_16(c);
  constexpr const char* kPaddings[] = {"zeros", "border", "reflection"};
  const Ints options = c.integers(0, 3);
  const char* const linear = c.graph().opset() < 20 ? "bilinear" : "linear";
  const Attributes attributes{{"mode", std::string(options[0] == GridSampleOptions::kNearest ? "nearest" : linear)},
                              {"padding_mode", std::string(kPaddings[options[1]])},
                              {"align_corners", options[2]}};
  const Order order = channels_first(4);
  c.set_result(c.graph().node("GridSample", {c.input(0, order), c.plain(1)}, attributes), order);
}

void pixel_shuffle(Converter& c) {
  const Order order = channels_first(4);
  const Attributes attributes{{"blocksize", c.integers(0, 1)[0]}, {"mode", std::string("CRD")}};
  c.set_result(c.graph().node("DepthToSpace", {c.input(0, order)}, attributes), order);
}

// ONNX's SpaceToDepth puts the channels in another order.
void pixel_unshuffle(Converter& c) {
  const Order order = channels_first(4);
  const int64_t factor = c.integers(0, 1)[0];
  Graph& g = c.graph();
  const Value deep = g.node("SpaceToDepth", {c.input(0, order)}, {{"blocksize", factor}});
  const Value by_block = g.reshape(positions_along(g, deep, 1), {factor * factor, -1});
  c.set_result(g.node("Gather", {deep, g.reshape(g.node("Transpose", {by_block}), {-1})}, {{"axis", 1}}), order);
}

// The numbers are the mode, the two amounts and then the axes.
void pad_from_inside(Converter& c) {
  const Order order = c.order(0);
  const Ints numbers = c.integers(0, static_cast<int>(c.op().numbers.size()));
  const auto mode = static_cast<PadMode>(numbers[0]);
  Graph& g = c.graph();
  Value x = c.input(0, order);
  Ints pads(2 * order.rank());
  for (const int64_t listed : std::span(numbers).subspan(3)) {
    const int64_t axis = position_of(order, listed);
    pads[axis] = numbers[1];
    pads[order.rank() + axis] = numbers[2];
    if (mode != PadMode::kCircular) continue;
    const Value last = g.slice(x, axis, numbers[1] > 0 ? -numbers[1] : INT64_MAX, INT64_MAX);
    x = g.node("Concat", {last, x, g.slice(x, axis, 0, numbers[2])}, {{"axis", axis}});
  }
  const std::string name = mode == PadMode::kReflect ? "reflect" : "edge";
  c.set_result(mode == PadMode::kCircular ? x : g.node("Pad", {x, g.ints(pads)}, {{"mode", name}}), order);
}

}  // namespace

void add_indexing_forms(Forms& forms) {
  forms.insert({{"sort", top_k},
                {"topk", top_k},
                {"cumsum", cumsum},
                {"flip", flip},
                {"roll", roll},
                {"tril", triangle("LessOrEqual")},
                {"triu", triangle("GreaterOrEqual")},
                {"one_hot", one_hot},
                {"scatter", scatter},
                {"scatter_add", scatter},
                {"index_add", index_add},
                {"grid_sample", grid_sample},
                {"index", index},
                {"index_put", index_put},
                {"pad_from_inside", pad_from_inside},
                {"pixel_shuffle", pixel_shuffle},
                {"pixel_unshuffle", pixel_unshuffle}});
}

}  // namespace berth::onnx
