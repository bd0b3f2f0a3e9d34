#include "berth/train/onnx.h"

#include <fmt/core.h>

#include "berth/core/ops/creation.h"
#include "berth/placement/scope.h"
#include "host/pending_file.h"
#include "train/io/onnx/converter.h"

namespace berth {
namespace {

// Primes, so that a product of sizes is never taken for another size.
constexpr int64_t kStretchFactors[] = {2, 3, 5, 7};

[[noreturn]] void refuse(std::string_view cause) { throw InvalidArgument(fmt::format("export_onnx: {}", cause)); }

struct TracedCall {
  OpTrace trace;
  std::vector<int> results;
};

TracedCall trace_call(const TensorFunction& function, const std::vector<Tensor>& inputs) {
  const NoGradScope no_grad;
  OpTracer tracer(inputs);
  std::vector<int> results;
  for (const Tensor& result : function(inputs)) results.push_back(tracer.value_of(result));
  if (results.empty()) refuse("the function gave no tensor, expected at least one");
  return {tracer.trace(), results};
}

std::vector<OnnxPort> all_ports(std::vector<OnnxPort> ports, size_t count, std::string_view kind) {
  if (ports.size() > count)
    refuse(fmt::format("the options describe {} {}s, and there are {}", ports.size(), kind, count));
  ports.resize(count);
  for (size_t i = 0; i < count; ++i) {
    if (ports[i].name.empty()) ports[i].name = i == 0 ? std::string(kind) : fmt::format("{}{}", kind, i);
  }
  return ports;
}

// Empty if no axis is dynamic.
std::vector<Tensor> longer_inputs(const std::vector<Tensor>& examples, const std::vector<OnnxPort>& ports) {
  std::map<std::string, int64_t> factors;
  std::vector<Shape> shapes;
  for (size_t i = 0; i < examples.size(); ++i) {
    Shape& shape = shapes.emplace_back(examples[i].shape());
    for (const auto& [axis, name] : ports[i].dynamic_axes) {
      if (axis < 0 || axis >= shape.rank() || shape[axis] == 0) {
        refuse(
            fmt::format("{} has the shape {}, whose axis {} cannot be dynamic", ports[i].name, to_string(shape), axis));
      }
      if (!factors.contains(name)) {
        if (factors.size() == std::size(kStretchFactors)) refuse("got more than four names of dynamic axes");
        factors.emplace(name, kStretchFactors[factors.size()]);
      }
      shape[axis] *= factors[name];
    }
  }
  std::vector<Tensor> longer;
  for (size_t i = 0; !factors.empty() && i < examples.size(); ++i) {
    const DeviceScope on(examples[i].device());
    longer.push_back(zeros(shapes[i], examples[i].dtype()));
  }
  return longer;
}

void require_same_ops(const TracedCall& example, const TracedCall& longer) {
  const auto same_op = [](const TracedOp& a, const TracedOp& b) {
    return a.name == b.name && a.inputs == b.inputs && a.numbers.size() == b.numbers.size();
  };
  const auto same_kind = [](const TracedValue& a, const TracedValue& b) {
    return a.shape.rank() == b.shape.rank() && a.constant.defined() == b.constant.defined();
  };
  if (example.results != longer.results || !std::ranges::equal(example.trace.ops, longer.trace.ops, same_op) ||
      !std::ranges::equal(example.trace.values, longer.trace.values, same_kind)) {
    refuse("the function runs other ops when a dynamic axis is longer; export with a fixed size");
  }
}

// Declares ports. A dynamic axis that has no name takes that of an earlier one of its size.
class AxisNames {
 public:
  onnx::Axes of(const onnx::Converter& converter, int value, const OnnxPort& port) {
    onnx::Axes axes;
    for (int axis = 0; axis < converter.trace().values[value].shape.rank(); ++axis) {
      const onnx::Size size = converter.size_of(value, axis);
      const auto given = port.dynamic_axes.find(axis);
      if (size.is_fixed()) {
        axes.emplace_back(size.example);
        continue;
      }
      const bool is_named = given != port.dynamic_axes.end();
      const std::string name = is_named ? given->second : fmt::format("{}_{}", port.name, axis);
      const std::string& earlier = names_.try_emplace({size.example, size.longer}, name).first->second;
      axes.emplace_back(is_named ? name : earlier);
    }
    return axes;
  }

 private:
  std::map<std::pair<int64_t, int64_t>, std::string> names_;
};

}  // namespace

std::string to_onnx(const TensorFunction& function, const std::vector<Tensor>& examples, const OnnxOptions& options) {
  const std::vector<OnnxPort> inputs = all_ports(options.inputs, examples.size(), "input");
  const std::vector<Tensor> stretched = longer_inputs(examples, inputs);
  const TracedCall example = trace_call(function, examples);
  const std::vector<OnnxPort> outputs = all_ports(options.outputs, example.results.size(), "output");
  std::set<std::string> names;
  for (const auto* ports : {&inputs, &outputs}) {
    for (const OnnxPort& port : *ports) {
      if (!names.insert(port.name).second) refuse(fmt::format("two ports are called {}", port.name));
    }
  }
  const TracedCall longer = stretched.empty() ? TracedCall() : trace_call(function, stretched);
  if (!stretched.empty()) require_same_ops(example, longer);

  const DeviceScope on("cpu");  // Where the constants are.
  onnx::Converter converter(example.trace, stretched.empty() ? example.trace : longer.trace,
                            {options.opset, options.half});
  onnx::Graph& graph = converter.graph();
  AxisNames axis_names;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    converter.add_input(i, inputs[i].name);
    graph.declare_input(inputs[i].name, examples[i].dtype(), axis_names.of(converter, i, inputs[i]));
  }
  converter.convert(example.results);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int value = example.results[i];
    const TracedValue& result = example.trace.values[value];
    graph.node("Identity", {converter.in_order(value, onnx::plain_order(result.shape.rank()))}, {}, {outputs[i].name});
    graph.declare_output(outputs[i].name, result.dtype, axis_names.of(converter, value, outputs[i]));
  }
  return graph.serialize(options.name, options.metadata);
}

void save_onnx(const std::filesystem::path& path, std::string_view bytes) {
  PendingFile file(path);
  file.append(bytes);
  file.commit_new();
}

}  // namespace berth
