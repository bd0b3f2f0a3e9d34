// Rewrites the nodes that the forms ask for, which are float32 and of operator set 13, for the graph's own precision
// and operator set.
#include <algorithm>

#include "train/io/onnx/graph.h"

namespace berth::onnx {
namespace {

bool is_among(std::string_view type, std::initializer_list<std::string_view> types) {
  return std::ranges::count(types, type) > 0;
}

// These gain most from float16, so their inputs are converted to it.
bool starts_half(std::string_view type) { return is_among(type, {"Conv", "ConvTranspose", "MatMul"}); }

// How many of a node's first inputs may be float16, if they already are. Nodes that can overflow, or that lose much in
// float16, take none. The other inputs are shapes, indices and scales.
size_t inputs_that_may_stay_half(std::string_view type) {
  if (starts_half(type) || is_among(type, {"Add", "Sub", "Mul", "Concat", "Clip"})) return SIZE_MAX;
  return is_among(type, {"Sigmoid", "HardSigmoid", "Tanh", "Relu", "LeakyRelu", "Softmax", "MaxPool", "Resize", "Slice",
                         "Reshape", "Transpose", "Squeeze", "Unsqueeze"})
             ? 1
             : 0;
}

}  // namespace

Value Graph::node(const std::string& type, const std::vector<Value>& inputs, const Attributes& attributes,
                  std::vector<Value> outputs) {
  if (outputs.empty()) outputs.push_back(new_name(type));
  Node next{type, inputs, attributes, outputs};
  if (opset_ < 13) lower_to_opset_11(next);
  if (opset_ >= 18 && next.type.starts_with("Reduce") && next.attributes.contains("axes")) {
    next.inputs.push_back(ints(std::get<Ints>(next.attributes.extract("axes").mapped())));
  }
  if (half_) choose_precision(next);
  write(next);
  return outputs[0];
}

// Leaves in `next` the last of the nodes that do its work.
void Graph::lower_to_opset_11(Node& next) {
  const std::string type = next.type;
  const std::vector<Value> inputs = next.inputs;
  const auto become = [&next](const char* other, std::vector<Value> others) {
    next = {other, std::move(others), {}, next.outputs};
  };
  if (is_among(type, {"Squeeze", "Unsqueeze", "ReduceSum"}) && inputs.size() == 2) {
    const std::vector<std::byte>& bytes = constants_.at(inputs[1]).bytes;
    Ints axes(bytes.size() / sizeof(int64_t));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(axes)).begin());
    next.attributes["axes"] = axes;
    next.inputs.pop_back();
  } else if (type == "Resize") {
    std::ranges::replace(next.inputs, kAbsent, floats({}, {0}));  // No input is optional.
  } else if (type == "LessOrEqual" || type == "GreaterOrEqual") {
    become("Or", {node(type == "LessOrEqual" ? "Less" : "Greater", inputs), node("Equal", inputs)});
  } else if (is_among(type, {"Softmax", "LogSoftmax"}) && std::get<int64_t>(next.attributes.at("axis")) != -1) {
    // The older ops take all axes from that one on.
    const Ints axis{std::get<int64_t>(next.attributes.at("axis"))};
    const Value shifted = node("Sub", {inputs[0], node("ReduceMax", inputs, {{"axes", axis}})});
    const Value powers = node("Exp", {shifted});
    const Value sum = node("ReduceSum", {powers, ints(axis)});
    type == "Softmax" ? become("Div", {powers, sum}) : become("Sub", {shifted, node("Log", {sum})});
  }
}

void Graph::choose_precision(Node& next) {
  if (is_among(next.type, {"Shape", "Size", "Cast"})) return;
  const std::span<Value> data =
      std::span(next.inputs).first(std::min(next.inputs.size(), inputs_that_may_stay_half(next.type)));
  const auto is_half = [this](const Value& x) { return halves_.contains(x); };
  const auto is_constant = [this](const Value& x) { return x.empty() || constants_.contains(x); };
  const auto fits = [this](const Value& x) { return !constants_.contains(x) || constants_.at(x).fits_half(); };
  const bool follows_half = std::ranges::any_of(data, is_half) &&
                            std::ranges::all_of(data, [&](const Value& x) { return is_half(x) || is_constant(x); });
  const bool in_half = !keeps_float32_ && std::ranges::all_of(data, fits) && (starts_half(next.type) || follows_half);
  for (size_t i = 0; i < next.inputs.size(); ++i) {
    Value& x = next.inputs[i];
    if (!x.empty() && is_half(x) != (in_half && i < data.size())) x = in_other_precision(x);
  }
  if (in_half) halves_.insert(next.outputs[0]);
}

Value Graph::in_other_precision(const Value& x) {
  if (converted_.contains(x)) return converted_.at(x);
  const bool to_half = !halves_.contains(x);
  Value name;
  if (constants_.contains(x)) {
    name = add_half_constant(constants_.at(x));
  } else {
    name = new_name("Cast");
    write({"Cast", {x}, {{"to", int64_t{to_half ? kFloat16 : kFloat32}}}, {name}});
  }
  if (to_half) halves_.insert(name);
  return converted_[x] = name;
}

}  // namespace berth::onnx
