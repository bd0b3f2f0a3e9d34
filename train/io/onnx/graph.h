// Builds an ONNX model. Callers ask for the float32 nodes of operator set 13, and graph_nodes.cc rewrites those.
#pragma once

#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "berth/core/tensor.h"

namespace berth::onnx {

using Value = std::string;  // The name of a tensor in the graph.
using Ints = std::vector<int64_t>;
using Attributes = std::map<std::string, std::variant<int64_t, float, Ints, std::string>>;
// Each is a length, or the name of one that the caller chooses.
using Axes = std::vector<std::variant<int64_t, std::string>>;

inline constexpr int kMinOpset = 11;
inline constexpr int kMaxOpset = 23;

inline constexpr const char* kAbsent = "";  // For an optional input.

// ONNX's numbers for them.
enum ElementType : uint8_t { kFloat32 = 1, kUInt8 = 2, kInt32 = 6, kInt64 = 7, kBool = 9, kFloat16 = 10 };

// Every floating dtype counts as float32.
ElementType element_type(DType dtype);
// The tensor's elements, in that type.
std::vector<std::byte> bytes_of(const Tensor& tensor);

class Graph {
 public:
  // With `half`, products and the nodes between them compute in float16. Throws InvalidArgument for an operator set
  // outside kMinOpset to kMaxOpset.
  Graph(int opset, bool half);

  int opset() const { return opset_; }

  // While this is set, new nodes compute in float32 in any graph.
  void keep_float32(bool keeps) { keeps_float32_ = keeps; }

  // Constants. Only those that a node reads go into the file.
  Value constant(const Tensor& tensor);
  Value floats(const std::vector<float>& values, const Shape& shape);
  Value scalar(double value) { return floats({static_cast<float>(value)}, {}); }
  Value ints(const Ints& values);

  // Gives the node's first output. Without `outputs`, it has one, with a new name.
  Value node(const std::string& type, const std::vector<Value>& inputs, const Attributes& attributes = {},
             std::vector<Value> outputs = {});
  Value new_name(std::string_view kind);
  Value cast(const Value& x, ElementType type) { return node("Cast", {x}, {{"to", int64_t{type}}}); }
  Value slice(const Value& x, int64_t axis, int64_t begin, int64_t end);
  // A 0 keeps that axis's length.
  Value reshape(const Value& x, const Ints& shape) { return node("Reshape", {x, ints(shape)}); }
  // Int64 [1].
  Value length(const Value& x, int64_t axis) { return slice(node("Shape", {x}), 0, axis, axis + 1); }
  // The smaller of two of those. Operator set 11 has no Min for integers.
  Value shorter(const Value& a, const Value& b) { return node("Where", {node("Less", {a, b}), a, b}); }
  // From a length to a float32 scalar.
  Value as_number(const Value& length) { return cast(node("Squeeze", {length}), kFloat32); }

  void declare_input(const Value& name, DType dtype, const Axes& axes);
  void declare_output(const Value& name, DType dtype, const Axes& axes);

  // The bytes of the file. Throws InvalidArgument past the format's limit of 2 GiB.
  std::string serialize(const std::string& name, const std::map<std::string, std::string>& metadata) const;

 private:
  struct Constant {
    bool fits_half() const;

    ElementType type;
    std::vector<std::byte> bytes;
    Shape shape;
    bool is_written = false;
  };
  struct Node {
    std::string type;
    std::vector<Value> inputs;
    Attributes attributes;
    std::vector<Value> outputs;
  };

  Value add_constant(ElementType type, std::span<const std::byte> bytes, const Shape& shape);
  Value add_half_constant(const Constant& floats);
  void write(const Node& node);

  void lower_to_opset_11(Node& next);
  void choose_precision(Node& next);
  Value in_other_precision(const Value& x);  // From float32 to float16, or back.

  int opset_;
  bool half_;
  bool keeps_float32_ = false;
  std::map<Value, Constant> constants_;
  std::set<Value> halves_;            // The values that are float16.
  std::map<Value, Value> converted_;  // What in_other_precision() has made.
  std::string graph_;                 // The fields of the GraphProto so far.
  int names_ = 0;
};

}  // namespace berth::onnx
