#include "train/io/onnx/graph.h"

#include <fmt/core.h>
#include <protozero/pbf_writer.hpp>

#include <bit>

#include "berth/allocator/labels.h"
#include "berth/core/ops/layout.h"
#include "berth/host/bytes.h"
#include "berth/host/error.h"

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

constexpr int kOperatorSet = 13;
constexpr int kIrVersion = 7;  // The one that came with that operator set.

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

Value Graph::new_name(std::string_view kind) {
  const std::string_view layer = LayerLabel::current();
  return fmt::format("{}{}{}_{}", layer, layer.empty() ? "" : "/", kind, names_++);
}

Value Graph::add_constant(ElementType type, std::span<const std::byte> bytes, const Shape& shape) {
  require_size(graph_.size() + bytes.size());
  Value name = new_name("constant");
  pbf_writer graph(graph_);
  pbf_writer tensor(graph, kGraphInitializer);
  for (const int64_t length : shape) tensor.add_int64(kTensorLength, length);
  tensor.add_int64(kTensorType, type);
  tensor.add_string(kTensorName, name);
  tensor.add_bytes(kTensorBytes, reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return name;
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

Value Graph::node(const std::string& type, const std::vector<Value>& inputs, const Attributes& attributes,
                  std::vector<Value> outputs) {
  if (outputs.empty()) outputs.push_back(new_name(type));
  pbf_writer graph(graph_);
  pbf_writer node(graph, kGraphNode);
  for (const Value& input : inputs) node.add_string(kNodeInput, input);
  for (const Value& output : outputs) node.add_string(kNodeOutput, output);
  node.add_string(kNodeName, outputs[0]);
  node.add_string(kNodeType, type);
  for (const auto& attribute : attributes) write_attribute(node, attribute);
  return outputs[0];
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
  model.add_int64(kModelIrVersion, kIrVersion);
  model.add_string(kModelProducerName, "Berth");
  model.add_bytes_vectored(kModelGraph, graph_, last_fields);
  {
    pbf_writer operators(model, kModelOperatorSet);
    operators.add_string(kOperatorSetDomain, "");
    operators.add_int64(kOperatorSetVersion, kOperatorSet);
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
