// The ONNX forms of the ops that rearrange and pick elements.
#include "train/io/onnx/converter.h"

namespace berth::onnx {
namespace {

void slice(Converter& c) {
  const Order order = c.order(0);
  const auto axis = static_cast<int>(c.number(0));
  const Size end = c.size_argument(2);
  Graph& g = c.graph();
  const Value last = end == c.size(0, axis) && !end.is_fixed() ? g.ints({INT64_MAX}) : c.length(end);
  std::vector<Value> inputs{c.input(0, order), c.length(c.size_argument(1)), last, g.ints({position_of(order, axis)})};
  if (const Size step = c.size_argument(3); step != Size{1, 1}) inputs.push_back(c.length(step));
  c.set_result(g.node("Slice", inputs), order);
}

// It adds no node: the same ONNX tensor now has its axes in another order.
void permute(Converter& c) {
  const Order order = c.order(0);
  Order axes;
  for (const int64_t axis : c.integers(0, order.rank())) axes.push_back(axis < 0 ? axis + order.rank() : axis);
  Order renamed;
  for (const int64_t axis : order) renamed.push_back(position_of(axes, axis));
  c.set_result(c.input(0, order), renamed);
}

void reshape(Converter& c) {
  const Order order = plain_order(c.result().shape.rank());
  Ints sizes;
  for (int axis = 0; axis < order.rank(); ++axis) {
    const Size size = c.result_size(axis);
    const bool stays = axis < c.info(0).shape.rank() && size == c.size(0, axis);
    sizes.push_back(size.is_fixed() ? size.example : stays ? 0 : -1);
  }
  const Value shape = std::ranges::count(sizes, -1) <= 1 ? c.graph().ints(sizes) : c.result_shape(order);
  c.set_result(c.graph().node("Reshape", {c.plain(0), shape}), order);
}

void concat(Converter& c) {
  const Order order = c.elementwise_order();
  std::vector<Value> parts(c.input_count());
  for (int i = 0; i < c.input_count(); ++i) parts[i] = c.input(i, order);
  c.set_result(c.graph().node("Concat", parts, {{"axis", position_of(order, c.integers(0, 1)[0])}}), order);
}

void stack(Converter& c) {
  const Order order = plain_order(c.result().shape.rank());
  const int64_t axis = position_of(order, c.integers(0, 1)[0]);
  Graph& g = c.graph();
  std::vector<Value> parts(c.input_count());
  for (int i = 0; i < c.input_count(); ++i) parts[i] = g.node("Unsqueeze", {c.plain(i), g.ints({axis})});
  c.set_result(g.node("Concat", parts, {{"axis", axis}}), order);
}

void pad(Converter& c) {
  const Order order = c.order(0);
  const Ints numbers = c.integers(0, 3);
  const int64_t axis = position_of(order, numbers[0]);
  Ints pads(2 * order.rank());
  pads[axis] = numbers[1];
  pads[order.rank() + axis] = numbers[2];
  Graph& g = c.graph();
  const ElementType type = element_type(c.result().dtype);
  const Value value = type == kFloat32 ? g.scalar(c.number(3)) : g.cast(g.scalar(c.number(3)), type);
  c.set_result(g.node("Pad", {c.input(0, order), g.ints(pads), value}), order);
}

void broadcast_to(Converter& c) {
  const Order order = c.elementwise_order();
  c.set_result(c.graph().node("Expand", {c.input(0, order), c.result_shape(order)}), order);
}

// The inputs are the source and the indices.
Form indexing(const char* type) {
  return [type](Converter& c) {
    const Value indices = c.input(1, plain_order(c.info(1).shape.rank()), DType::kInt32);
    c.set_result(c.graph().node(type, {c.plain(0), indices}, {{"axis", c.integers(0, 1)[0]}}),
                 plain_order(c.result().shape.rank()));
  };
}

}  // namespace

void add_layout_forms(Forms& forms) {
  forms.insert({{"slice", slice},
                {"permute", permute},
                {"reshape", reshape},
                {"squeeze", reshape},
                {"unsqueeze", reshape},
                {"concat", concat},
                {"stack", stack},
                {"pad", pad},
                {"broadcast_to", broadcast_to},
                {"gather", indexing("GatherElements")},
                {"index_select", indexing("Gather")},
                {"embedding", indexing("Gather")}});
}

}  // namespace berth::onnx
