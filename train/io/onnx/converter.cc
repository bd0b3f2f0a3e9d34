#include "train/io/onnx/converter.h"

#include <fmt/core.h>

#include <ranges>

#include "berth/allocator/labels.h"
#include "berth/core/ops/layout.h"
#include "berth/host/error.h"

namespace berth::onnx {
namespace {

constexpr size_t kResultReader = SIZE_MAX;

const Forms& all_forms() {
  static const Forms forms = [] {
    Forms all;
    for (const auto add :
         {add_elementwise_forms, add_layout_forms, add_indexing_forms, add_layer_forms, add_detection_forms})
      add(all);
    return all;
  }();
  return forms;
}

}  // namespace

Order plain_order(int rank) {
  Order order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

Order channels_first(int rank) {
  Order order{0, rank - 1};
  for (int axis = 1; axis + 1 < rank; ++axis) order.push_back(axis);
  return order;
}

int64_t position_of(const Order& order, int64_t axis) {
  return std::find(order.begin(), order.end(), axis < 0 ? axis + order.rank() : axis) - order.begin();
}

void Converter::add_input(int value, const Value& name) {
  placed_[value].push_back({plain_order(trace_.values[value].shape.rank()), name});
}

void Converter::convert(const std::vector<int>& results) {
  readers_.assign(trace_.values.size(), {});
  for (const int value : results) readers_[value].push_back(kResultReader);
  const auto is_needed = [this](const TracedOp& op) {
    return std::any_of(op.outputs.begin(), op.outputs.end(), [this](int value) { return !readers_[value].empty(); });
  };
  for (size_t i = trace_.ops.size(); i-- > 0;) {
    if (!is_needed(trace_.ops[i])) continue;
    for (const int value : trace_.ops[i].inputs) {
      if (value != TracedOp::kAbsent) readers_[value].push_back(i);
    }
  }
  for (current_ = 0; current_ < trace_.ops.size(); ++current_) {
    if (!is_needed(op())) continue;
    const LayerLabel label(op().layer);
    const auto form = all_forms().find(op().name);
    if (form == all_forms().end()) refuse("it has no ONNX form");
    const bool bounds = op().name == "maximum" || op().name == "minimum" || op().name == "clamp";
    if (bounds && graph_.opset() < 12 && !is_floating(result().dtype))
      refuse("for integers it needs opset 12 or later");
    require_fixed_constants();
    form->second(*this);
    for (const int value : op().outputs) {
      if (placed_[value].empty() && !readers_[value].empty()) refuse("one of its results has no ONNX form");
    }
  }
}

void Converter::require_fixed_constants() const {
  for (int i = 0; is_dynamic() && i < input_count(); ++i) {
    if (!has(i) || !info(i).constant.defined()) continue;
    const Tensor& other = longer_.values[op().inputs[i]].constant;
    if (other.shape() != info(i).shape || bytes_of(other) != bytes_of(info(i).constant)) {
      refuse("one of its constants follows a dynamic axis; export with a fixed size");
    }
  }
}

void Converter::refuse(std::string_view cause) const {
  throw InvalidArgument(fmt::format("export_onnx: cannot export {}{}: {}", op().name,
                                    op().layer.empty() ? "" : fmt::format(" in {}", op().layer), cause));
}

Value Converter::in_order(int value, const Order& order) {
  std::vector<Placed>& known = placed_[value];
  for (const Placed& each : known) {
    if (each.order == order) return each.name;
  }
  if (const Tensor& constant = trace_.values[value].constant; constant.defined()) {
    return known.emplace_back(order, graph_.constant(permute(constant, order))).name;
  }
  Ints moves;
  for (const int64_t axis : order) moves.push_back(position_of(known[0].order, axis));
  return known.emplace_back(order, graph_.node("Transpose", {known[0].name}, {{"perm", moves}})).name;
}

double Converter::number(int index) const {
  if (op().numbers[index] != longer_.ops[current_].numbers[index]) {
    refuse("one of its numbers follows a dynamic axis; export with a fixed size");
  }
  return op().numbers[index];
}

Ints Converter::integers(int first, int count) const {
  Ints values;
  for (int i = 0; i < count; ++i) values.push_back(static_cast<int64_t>(number(first + i)));
  return values;
}

Size Converter::size_argument(int index) const {
  return {static_cast<int64_t>(op().numbers[index]), static_cast<int64_t>(longer_.ops[current_].numbers[index])};
}

Order Converter::order(int input) const {
  return info(input).constant.defined() ? plain_order(info(input).shape.rank()) : placed_[op().inputs[input]][0].order;
}

Order Converter::elementwise_order() const {
  for (int i = 0; i < input_count(); ++i) {
    if (has(i) && !info(i).constant.defined() && info(i).shape.rank() == result().shape.rank()) return order(i);
  }
  return plain_order(result().shape.rank());
}

Value Converter::input(int input, const Order& order, std::optional<DType> dtype) {
  const TracedValue& x = info(input);
  const int missing = x.shape.rank() == 0 ? 0 : order.rank() - x.shape.rank();
  // The new axes have size one, so they can be put wherever the order wants them.
  Order own;
  Ints new_axes;
  for (int i = 0; x.shape.rank() > 0 && i < order.rank(); ++i) {
    order[i] < missing ? new_axes.push_back(i) : own.push_back(order[i] - missing);
  }
  Value name = in_order(op().inputs[input], own);
  if (!new_axes.empty()) name = graph_.node("Unsqueeze", {name, graph_.ints(new_axes)});
  return dtype && element_type(*dtype) != element_type(x.dtype) ? graph_.cast(name, element_type(*dtype)) : name;
}

const Tensor& Converter::constant(int input) const {
  if (!info(input).constant.defined()) refuse("its parameters depend on the inputs");
  return info(input).constant;
}

Value Converter::length(Size size) {
  if (size.is_fixed()) return graph_.ints({size.example});
  // The dynamic sizes that are at hand, latest first, each with the value and the axis that have it.
  struct Source {
    Size size;
    int value;
    int axis;
  };
  std::vector<Source> sources;
  for (int value = static_cast<int>(placed_.size()) - 1; value >= 0; --value) {
    for (int axis = 0; !placed_[value].empty() && axis < trace_.values[value].shape.rank(); ++axis) {
      const Size own = size_of(value, axis);
      const bool is_new = std::ranges::find(sources, own, &Source::size) == sources.end();
      if (!own.is_fixed() && own.example > 0 && is_new) sources.push_back({own, value, axis});
    }
  }
  const auto read = [this](const Source& source) {
    const Placed& placed = placed_[source.value][0];
    return graph_.length(placed.name, position_of(placed.order, source.axis));
  };
  const auto is_multiple = [](Size whole, Size part) {
    return part.example > 0 && whole.example % part.example == 0 &&
           whole.longer == whole.example / part.example * part.longer;
  };
  if (const auto same = std::ranges::find(sources, size, &Source::size); same != sources.end()) return read(*same);
  for (const Source& one : sources) {
    if (is_multiple(size, one.size))
      return graph_.node("Mul", {read(one), graph_.ints({size.example / one.size.example})});
    if (is_multiple(one.size, size))
      return graph_.node("Div", {read(one), graph_.ints({one.size.example / size.example})});
    const int64_t offset = size.example - one.size.example;
    if (size.longer - one.size.longer == offset) return graph_.node("Add", {read(one), graph_.ints({offset})});
  }
  for (const Source& one : sources) {
    for (const Source& other : sources) {
      const Size product{one.size.example * other.size.example, one.size.longer * other.size.longer};
      if (product == size) return graph_.node("Mul", {read(one), read(other)});
    }
  }
  refuse(
      fmt::format("a size of {} follows the dynamic axes in an unknown way; export with a fixed size", size.example));
}

Value Converter::result_shape(const Order& order) {
  Ints fixed;
  for (const int64_t axis : order) {
    if (const Size size = result_size(static_cast<int>(axis)); size.is_fixed()) fixed.push_back(size.example);
  }
  if (std::ssize(fixed) == order.rank()) return graph_.ints(fixed);
  std::vector<Value> lengths;
  for (const int64_t axis : order) lengths.push_back(length(result_size(static_cast<int>(axis))));
  return graph_.node("Concat", lengths, {{"axis", 0}});
}

void Converter::set_result(const Value& name, const Order& order, int output) {
  placed_[op().outputs[output]].push_back({order, name});
}

const TracedOp* Converter::sole_reader(std::string_view name) const {
  const std::vector<size_t>& readers = readers_[op().outputs[0]];
  if (readers.size() != 1 || readers[0] == kResultReader) return nullptr;
  const TracedOp& reader = trace_.ops[readers[0]];
  return reader.name == name && reader.inputs[0] == op().outputs[0] ? &reader : nullptr;
}

}  // namespace berth::onnx
