#include "train/io/onnx/graph.h"

#include <fmt/core.h>
#include <protozero/pbf_writer.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "berth/allocator/labels.h"
#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/host/bytes.h"
#include "berth/host/error.h"
#include "host/require_range.h"

namespace berth::onnx {
namespace {

using protozero::pbf_writer;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

// The numbers of onnx.proto's fields, each after its message.
enum Field : protozero::pbf_tag_type {
  kModelIrVersion = 1,
  kModelProducerName = 2,
  kModelGraph = 7,
  kModelOperatorSet = 8,
  kModelMetadata = 14,
  kOperatorSetDomain = 1,
  kOperatorSetVersion = 2,
  kEntryKey = 1,
  kEntryValue = 2,
  kGraphNode = 1,
  kGraphName = 2,
  kGraphInitializer = 5,
  kGraphInput = 11,
  kGraphOutput = 12,
  kNodeInput = 1,
  kNodeOutput = 2,
  kNodeName = 3,
  kNodeType = 4,
  kNodeAttribute = 5,
  kAttributeName = 1,
  kAttributeFloat = 2,
  kAttributeInt = 3,
  kAttributeString = 4,
  kAttributeInts = 8,
  kAttributeType = 20,
  kTensorLength = 1,
  kTensorType = 2,
  kTensorName = 8,
  kTensorBytes = 9,
  kValueName = 1,
  kValueType = 2,
  kTypeOfTensor = 1,
  kTypeElement = 1,
  kTypeShape = 2,
  kShapeAxis = 1,
  kAxisLength = 1,
  kAxisName = 2,
};

enum AttributeType { kFloat = 1, kInt = 2, kString = 3, kInts = 7 };

// The version of the file format that came with an operator set.
int ir_version(int opset) {
  constexpr int kFirstOpsets[] = {11, 12, 15, 19, 21, 23};  // Of versions 6 and up.
  return 5 + static_cast<int>(std::ranges::count_if(kFirstOpsets, [opset](int first) { return first <= opset; }));
}

void require_size(size_t bytes) {
  if (bytes <= INT32_MAX) return;
  throw InvalidArgument(fmt::format("export_onnx: the model takes {} or more, expected under ONNX's limit of 2 GiB",
                                    format_bytes(bytes)));
}

void write_attribute(pbf_writer& node, const Attributes::value_type& entry) {
  pbf_writer attribute(node, kNodeAttribute);
  attribute.add_string(kAttributeName, entry.first);
  if (const auto* number = std::get_if<int64_t>(&entry.second)) {
    attribute.add_int64(kAttributeInt, *number);
    attribute.add_enum(kAttributeType, kInt);
  } else if (const auto* real = std::get_if<float>(&entry.second)) {
    attribute.add_float(kAttributeFloat, *real);
    attribute.add_enum(kAttributeType, kFloat);
  } else if (const auto* text = std::get_if<std::string>(&entry.second)) {
    attribute.add_string(kAttributeString, *text);
    attribute.add_enum(kAttributeType, kString);
  } else {
    for (const int64_t each : std::get<Ints>(entry.second)) attribute.add_int64(kAttributeInts, each);
    attribute.add_enum(kAttributeType, kInts);
  }
}

void write_declaration(std::string& bytes, Field field, const std::string& name, DType dtype, const Axes& axes) {
  pbf_writer graph(bytes);
  pbf_writer value(graph, field);
  value.add_string(kValueName, name);
  pbf_writer type(value, kValueType);
  pbf_writer tensor(type, kTypeOfTensor);
  tensor.add_int64(kTypeElement, element_type(dtype));
  // A nested writer would leave an empty message out, and a scalar needs one.
  if (axes.empty()) return tensor.add_message(kTypeShape, std::string());
  pbf_writer shape(tensor, kTypeShape);
  for (const auto& length : axes) {
    pbf_writer axis(shape, kShapeAxis);
    if (const auto* fixed = std::get_if<int64_t>(&length)) {
      axis.add_int64(kAxisLength, *fixed);
    } else {
      axis.add_string(kAxisName, std::get<std::string>(length));
    }
  }
}

}  // namespace

ElementType element_type(DType dtype) {
  if (is_floating(dtype)) return kFloat32;
  if (is_mask(dtype)) return dtype == DType::kBool ? kBool : kUInt8;
  return dtype == DType::kInt64 ? kInt64 : kInt32;
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  const Tensor exported = is_floating(tensor.dtype()) ? berth::cast(tensor, DType::kFloat32) : tensor;
  std::vector<std::byte> bytes(exported.numel() * size_of(exported.dtype()));
  exported.read(bytes);
  return bytes;
}

Graph::Graph(int opset, bool half) : opset_(opset), half_(half) { require_range("opset", opset, kMinOpset, kMaxOpset); }

Value Graph::new_name(std::string_view kind) {
  const std::string_view layer = LayerLabel::current();
  return fmt::format("{}{}{}_{}", layer, layer.empty() ? "" : "/", kind, names_++);
}

Value Graph::add_constant(ElementType type, std::span<const std::byte> bytes, const Shape& shape) {
  Value name = new_name("constant");
  constants_.emplace(name, Constant{type, {bytes.begin(), bytes.end()}, shape});
  return name;
}

bool Graph::Constant::fits_half() const {
  constexpr float kMaxHalf = 65504;
  if (type != kFloat32) return false;
  std::vector<float> values(shape.numel());
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return std::ranges::none_of(values, [](float value) { return std::isfinite(value) && std::abs(value) > kMaxHalf; });
}

Value Graph::add_half_constant(const Constant& floats) {
  std::vector<std::byte> bytes(floats.bytes.size() / 2);
  berth::cast(from_bytes(floats.bytes, floats.shape, DType::kFloat32), DType::kFloat16).read(bytes);
  return add_constant(kFloat16, bytes, floats.shape);
}

Value Graph::constant(const Tensor& tensor) {
  return add_constant(element_type(tensor.dtype()), bytes_of(tensor), tensor.shape());
}

Value Graph::floats(const std::vector<float>& values, const Shape& shape) {
  return add_constant(kFloat32, std::as_bytes(std::span(values)), shape);
}

Value Graph::ints(const Ints& values) {
  return add_constant(kInt64, std::as_bytes(std::span(values)), {std::ssize(values)});
}

void Graph::write(const Node& node) {
  pbf_writer graph(graph_);
  for (const Value& input : node.inputs) {
    const auto found = constants_.find(input);
    if (found == constants_.end() || std::exchange(found->second.is_written, true)) continue;
    const Constant& constant = found->second;
    require_size(graph_.size() + constant.bytes.size());
    pbf_writer tensor(graph, kGraphInitializer);
    for (const int64_t length : constant.shape) tensor.add_int64(kTensorLength, length);
    tensor.add_int64(kTensorType, constant.type);
    tensor.add_string(kTensorName, input);
    tensor.add_bytes(kTensorBytes, reinterpret_cast<const char*>(constant.bytes.data()), constant.bytes.size());
  }
  pbf_writer fields(graph, kGraphNode);
  for (const Value& input : node.inputs) fields.add_string(kNodeInput, input);
  for (const Value& output : node.outputs) fields.add_string(kNodeOutput, output);
  fields.add_string(kNodeName, node.outputs[0]);
  fields.add_string(kNodeType, node.type);
  for (const auto& attribute : node.attributes) write_attribute(fields, attribute);
}

Value Graph::slice(const Value& x, int64_t axis, int64_t begin, int64_t end) {
  return node("Slice", {x, ints({begin}), ints({end}), ints({axis})});
}

void Graph::declare_input(const Value& name, DType dtype, const Axes& axes) {
  write_declaration(graph_, kGraphInput, name, dtype, axes);
}

void Graph::declare_output(const Value& name, DType dtype, const Axes& axes) {
  write_declaration(graph_, kGraphOutput, name, dtype, axes);
}

std::string Graph::serialize(const std::string& name, const std::map<std::string, std::string>& metadata) const {
  std::string last_fields;
  pbf_writer(last_fields).add_string(kGraphName, name);

  std::string bytes;
  pbf_writer model(bytes);
  model.add_int64(kModelIrVersion, ir_version(opset_));
  model.add_string(kModelProducerName, "Berth");
  model.add_bytes_vectored(kModelGraph, graph_, last_fields);
  {
    pbf_writer operators(model, kModelOperatorSet);
    operators.add_string(kOperatorSetDomain, "");
    operators.add_int64(kOperatorSetVersion, opset_);
  }
  for (const auto& [key, value] : metadata) {
    pbf_writer entry(model, kModelMetadata);
    entry.add_string(kEntryKey, key);
    entry.add_string(kEntryValue, value);
  }
  require_size(bytes.size());
  return bytes;
}

}  // namespace berth::onnx
