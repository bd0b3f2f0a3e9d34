// Turns a trace of Berth's ops into ONNX nodes.
//
// Berth's images are NHWC and ONNX's are NCHW. So each value remembers the order in which its ONNX tensor holds the
// axes, an op asks for the order that it needs, and a Transpose is added only where the two differ.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "core/op_trace.h"
#include "train/io/onnx/graph.h"

namespace berth::onnx {

// Axis i of the ONNX tensor is axis order[i] of Berth's.
using Order = Shape;

Order plain_order(int rank);
// [N, ..., C] as [N, C, ...].
Order channels_first(int rank);
// Where Berth's axis, which may count from the end, lies in the ONNX tensor.
int64_t position_of(const Order& order, int64_t axis);

// A size or a number, in the trace of the examples and in that of the longer inputs. If the two differ, it is dynamic.
struct Size {
  bool is_fixed() const { return example == longer; }
  bool operator==(const Size&) const = default;

  int64_t example = 0;
  int64_t longer = 0;
};

class Converter {
 public:
  // `longer` has the same ops as `example`. It is `example` itself if no axis is dynamic.
  Converter(const OpTrace& example, const OpTrace& longer, Graph graph)
      : trace_(example), longer_(longer), graph_(std::move(graph)), placed_(example.values.size()) {}

  void add_input(int value, const Value& name);
  // Adds the nodes of the ops that these values need.
  void convert(const std::vector<int>& results);
  // The value's ONNX tensor, with its axes in this order.
  Value in_order(int value, const Order& order);
  Size size_of(int value, int axis) const {
    return {trace_.values[value].shape[axis], longer_.values[value].shape[axis]};
  }

  // The rest is for the ONNX forms of ops, and speaks of the op that is being converted.
  Graph& graph() { return graph_; }
  bool is_dynamic() const { return &trace_ != &longer_; }
  const TracedOp& op() const { return trace_.ops[current_]; }
  [[noreturn]] void refuse(std::string_view cause) const;

  int input_count() const { return static_cast<int>(op().inputs.size()); }
  bool has(int input) const { return op().inputs[input] != TracedOp::kAbsent; }
  const TracedValue& info(int input) const { return trace_.values[op().inputs[input]]; }
  const TracedValue& result() const { return trace_.values[op().outputs[0]]; }
  Size size(int input, int axis) const { return size_of(op().inputs[input], axis); }
  Size result_size(int axis) const { return size_of(op().outputs[0], axis); }
  // These two refuse a number that follows a dynamic axis.
  double number(int index) const;
  Ints integers(int first, int count) const;
  Size size_argument(int index) const;

  // The order in which an input is at hand.
  Order order(int input) const;
  // That of the first input of the result's rank that is no constant.
  Order elementwise_order() const;
  // An input in `order`, with leading axes added as broadcasting adds them, and converted if a dtype is given.
  Value input(int input, const Order& order, std::optional<DType> dtype = {});
  Value plain(int input) { return this->input(input, plain_order(info(input).shape.rank())); }
  // Refuses an input that is no constant.
  const Tensor& constant(int input) const;
  // Int64 [1]. A dynamic size is computed from the shapes of earlier values.
  Value length(Size size);
  // Int64 [rank]: the result's shape, in `order`.
  Value result_shape(const Order& order);
  void set_result(const Value& name, const Order& order, int output = 0);

  // The one op that reads this op's result, as its first input, if it is called `name`.
  const TracedOp* sole_reader(std::string_view name) const;
  const OpTrace& trace() const { return trace_; }
  // Says that this op's nodes have done the arithmetic of `reader` too.
  void absorb(const TracedOp* reader) { absorbed_.insert(reader); }
  bool is_absorbed() const { return absorbed_.contains(&op()); }

 private:
  struct Placed {
    Order order;
    Value name;
  };

  void require_fixed_constants() const;

  const OpTrace& trace_;
  const OpTrace& longer_;
  Graph graph_;
  std::vector<std::vector<Placed>> placed_;   // For each value: as it was made, and then its transposes.
  std::vector<std::vector<size_t>> readers_;  // For each value, the ops that are needed and read it.
  std::set<const TracedOp*> absorbed_;
  size_t current_ = 0;
};

// Adds an op's nodes, and sets its results.
using Form = std::function<void(Converter&)>;
using Forms = std::map<std::string_view, Form>;

void add_elementwise_forms(Forms& forms);
void add_layout_forms(Forms& forms);
void add_indexing_forms(Forms& forms);
void add_layer_forms(Forms& forms);
void add_detection_forms(Forms& forms);

}  // namespace berth::onnx
