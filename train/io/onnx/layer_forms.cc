// The ONNX forms of convolutions, products, norms, pools and attention.
#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/spatial.h"
#include "berth/kernels/options.h"
#include "train/io/onnx/converter.h"

namespace berth::onnx {
namespace {

// NCHW. It is also the order of ONNX's filters.
Order images() { return channels_first(4); }

Ints at_both_ends(const Ints& padding) { return {padding[0], padding[1], padding[0], padding[1]}; }

// What a batch norm does to each channel, before its activation.
struct ChannelAffine {
  Tensor scale;
  Tensor shift;
};

// Its inputs are x, gamma, beta, the mean, the variance and the residual. Nothing if the middle four are not constants.
std::optional<ChannelAffine> affine_of(const OpTrace& trace, const TracedOp& norm) {
  std::array<Tensor, 4> tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = trace.values[norm.inputs[i + 1]].constant;
    if (!tensors[i].defined()) return std::nullopt;
  }
  const auto& [gamma, beta, mean, variance] = tensors;
  const Tensor scale = gamma / berth::sqrt(variance + norm.numbers[0]);
  return ChannelAffine{scale, beta - mean * scale};
}

Attributes convolution_attributes(Converter& c) {
  const Shape& filters = c.info(1).shape;
  return {{"kernel_shape", Ints{filters[1], filters[2]}},
          {"strides", c.integers(0, 2)},
          {"pads", at_both_ends(c.integers(2, 2))},
          {"dilations", c.integers(4, 2)},
          {"group", c.integers(6, 1)[0]}};
}

std::vector<Value> convolution_inputs(Converter& c) {
  std::vector<Value> inputs{c.input(0, images()), c.input(1, images())};
  if (c.has(2)) inputs.push_back(c.plain(2));
  return inputs;
}

void conv2d(Converter& c) {
  Graph& g = c.graph();
  const TracedOp* norm = c.sole_reader("batch_norm");
  const bool has_constants = c.info(1).constant.defined() && (!c.has(2) || c.info(2).constant.defined());
  const std::optional<ChannelAffine> folded =
      norm != nullptr && has_constants ? affine_of(c.trace(), *norm) : std::nullopt;
  if (!folded) return c.set_result(g.node("Conv", convolution_inputs(c), convolution_attributes(c)), images());
  c.absorb(norm);
  const Tensor filters = permute(c.constant(1) * reshape(folded->scale, {-1, 1, 1, 1}), images());
  const Tensor bias = c.has(2) ? c.constant(2) * folded->scale + folded->shift : folded->shift;
  c.set_result(g.node("Conv", {c.input(0, images()), g.constant(filters), g.constant(bias)}, convolution_attributes(c)),
               images());
}

void conv_transpose2d(Converter& c) {
  Attributes attributes = convolution_attributes(c);
  attributes["output_padding"] = c.integers(7, 2);
  c.set_result(c.graph().node("ConvTranspose", convolution_inputs(c), attributes), images());
}

Value activate(Graph& g, const Value& x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return g.node("Relu", {x});
    case Activation::kRelu6:
      return g.node("Clip", {x, g.scalar(0), g.scalar(6)});
    case Activation::kSilu:
      return g.node("Mul", {x, g.node("Sigmoid", {x})});
    case Activation::kNone:
      break;
  }
  return x;
}

void batch_norm(Converter& c) {
  Graph& g = c.graph();
  const Order order = c.order(0);
  Value y = c.input(0, order);
  if (!c.is_absorbed()) {
    const std::optional<ChannelAffine> affine = affine_of(c.trace(), c.op());
    if (!affine) c.refuse("its parameters depend on the inputs");
    Shape shape;
    for (const int64_t axis : order) shape.push_back(axis + 1 == order.rank() ? -1 : 1);
    y = g.node("Add", {g.node("Mul", {y, g.constant(reshape(affine->scale, shape))}),
                       g.constant(reshape(affine->shift, shape))});
  }
  y = activate(g, y, static_cast<Activation>(c.number(1)));
  c.set_result(c.has(5) ? g.node("Add", {c.input(5, order), y}) : y, order);
}

// Applies the optional gamma and beta, which are inputs 1 and 2.
void finish_norm(Converter& c, Value y, const Order& order) {
  if (c.has(1)) y = c.graph().node("Mul", {y, c.input(1, order)});
  if (c.has(2)) y = c.graph().node("Add", {y, c.input(2, order)});
  c.set_result(y, order);
}

Value standardize(Graph& g, const Value& x, const Ints& axes, double epsilon, bool centers = true) {
  const Value centred = centers ? g.node("Sub", {x, g.node("ReduceMean", {x}, {{"axes", axes}})}) : x;
  const Value variance = g.node("ReduceMean", {g.node("Pow", {centred, g.scalar(2)})}, {{"axes", axes}});
  return g.node("Div", {centred, g.node("Sqrt", {g.node("Add", {variance, g.scalar(epsilon)})})});
}

void layer_norm(Converter& c) {
  const Order order = c.order(0);
  Ints axes;
  for (int axis = c.has(1) ? -c.info(1).shape.rank() : -1; axis < 0; ++axis) axes.push_back(position_of(order, axis));
  finish_norm(c, standardize(c.graph(), c.input(0, order), axes, c.number(0), c.op().name == "layer_norm"), order);
}

void group_norm(Converter& c) {
  Graph& g = c.graph();
  const Order order = channels_first(c.result().shape.rank());
  const Value x = c.input(0, order);
  const Value grouped = standardize(g, g.reshape(x, {0, c.integers(0, 1)[0], -1}), {2}, c.number(1));
  finish_norm(c, g.node("Reshape", {grouped, g.node("Shape", {x})}), order);
}

// The numbers are the size, the stride and the padding, each for both axes, and then the ceil mode.
Attributes pool_attributes(Converter& c) {
  const Ints size = c.integers(0, 2);
  Ints stride = c.integers(2, 2);
  for (const int axis : {0, 1}) stride[axis] = stride[axis] == 0 ? size[axis] : stride[axis];
  return {{"kernel_shape", size},
          {"strides", stride},
          {"pads", at_both_ends(c.integers(4, 2))},
          {"ceil_mode", c.integers(6, 1)[0]}};
}

void max_pool2d(Converter& c) {
  c.set_result(c.graph().node("MaxPool", {c.input(0, images())}, pool_attributes(c)), images());
}

void avg_pool2d(Converter& c) {
  Attributes attributes = pool_attributes(c);
  attributes["count_include_pad"] = c.integers(7, 1)[0];
  c.set_result(c.graph().node("AveragePool", {c.input(0, images())}, attributes), images());
}

// [out, in]: row i averages the window of output i.
Value adaptive_windows(Graph& g, int64_t in, int64_t out) {
  std::vector<float> weights(out * in);
  for (int64_t i = 0; i < out; ++i) {
    const int64_t begin = i * in / out;
    const int64_t end = ((i + 1) * in + out - 1) / out;
    std::fill_n(weights.begin() + i * in + begin, end - begin, 1 / static_cast<float>(end - begin));
  }
  return g.floats(weights, {out, in});
}

void adaptive_avg_pool2d(Converter& c) {
  Graph& g = c.graph();
  const Value x = c.input(0, images());
  const Ints size = c.integers(0, 2);
  if (size == Ints{1, 1}) return c.set_result(g.node("GlobalAveragePool", {x}), images());
  if (!c.size(0, 1).is_fixed() || !c.size(0, 2).is_fixed())
    c.refuse("its windows follow a dynamic axis; export with a fixed size");
  const Value rows = g.node("MatMul", {adaptive_windows(g, c.size(0, 1).example, size[0]), x});
  c.set_result(g.node("MatMul", {rows, g.node("Transpose", {adaptive_windows(g, c.size(0, 2).example, size[1])})}),
               images());
}

Attributes resize_attributes(Interpolation interpolation) {
  if (interpolation == Interpolation::kNearest) {
    return {{"mode", "nearest"}, {"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "floor"}};
  }
  return {
      {"mode", "linear"},
      {"coordinate_transformation_mode", interpolation == Interpolation::kBilinear ? "half_pixel" : "align_corners"}};
}

void resize(Converter& c) {
  c.set_result(c.graph().node("Resize", {c.input(0, images()), kAbsent, kAbsent, c.result_shape(images())},
                              resize_attributes(static_cast<Interpolation>(c.number(0)))),
               images());
}

void upsample_nearest(Converter& c) {
  const auto factor = static_cast<float>(c.number(0));
  c.set_result(c.graph().node("Resize", {c.input(0, images()), kAbsent, c.graph().floats({1, 1, factor, factor}, {4})},
                              resize_attributes(Interpolation::kNearest)),
               images());
}

void matmul(Converter& c) {
  c.set_result(c.graph().node("MatMul", {c.plain(0), c.plain(1)}), plain_order(c.result().shape.rank()));
}

void linear(Converter& c) {
  const Value product = c.graph().node("MatMul", {c.plain(0), c.input(1, {1, 0})});
  c.set_result(c.has(2) ? c.graph().node("Add", {product, c.plain(2)}) : product, plain_order(c.result().shape.rank()));
}

// The inputs are q, k, v and the mask. The numbers are whether it is causal, the scale or zero, and the offset.
void attention(Converter& c) {
  Graph& g = c.graph();
  const Order order = plain_order(c.result().shape.rank());
  Order swapped = order;
  std::swap(swapped[-1], swapped[-2]);
  const double scale = c.number(1) != 0 ? c.number(1) : 1 / std::sqrt(static_cast<double>(c.info(0).shape[-1]));
  if (c.number(1) == 0 && !c.size(0, -1).is_fixed()) c.refuse("its depth follows a dynamic axis");
  // Grouped heads are repeated.
  const auto for_each_head = [&](const Value& x) {
    if (order.rank() < 4 || c.info(0).shape[-3] == c.info(1).shape[-3]) return x;
    if (!c.size(0, -3).is_fixed() || !c.size(1, -3).is_fixed()) c.refuse("its grouped heads follow a dynamic axis");
    Ints heads(c.info(0).shape[-3]);
    for (int64_t i = 0; i < std::ssize(heads); ++i) heads[i] = i * c.info(1).shape[-3] / std::ssize(heads);
    return g.node("Gather", {x, g.ints(heads)}, {{"axis", -3}});
  };
  const Value keys = for_each_head(c.input(1, swapped));
  Value scores = g.node("Mul", {g.node("MatMul", {c.plain(0), keys}), g.scalar(scale)});
  if (c.has(3)) {
    scores = is_floating(c.info(3).dtype) ? g.node("Add", {scores, c.plain(3)})
                                          : g.node("Where", {g.cast(c.plain(3), kBool), scores, g.scalar(-INFINITY)});
  }
  if (c.number(0) != 0) {
    const auto positions = [&](int axis) {
      return g.node("Range", {g.scalar(0), g.as_number(g.length(scores, order.rank() + axis)), g.scalar(1)});
    };
    Value last_seen = g.reshape(positions(-2), {-1, 1});
    if (c.size_argument(2) != Size{}) last_seen = g.node("Add", {last_seen, g.as_number(c.length(c.size_argument(2)))});
    const Value is_later = g.node("Greater", {positions(-1), last_seen});
    scores = g.node("Where", {is_later, g.scalar(-INFINITY), scores});
  }
  Value shares = g.node("Softmax", {scores}, {{"axis", -1}});
  // A query that may attend to nothing gives zeros.
  if (c.has(3)) shares = g.node("Where", {g.node("IsNaN", {shares}), g.scalar(0), shares});
  c.set_result(g.node("MatMul", {shares, for_each_head(c.plain(2))}), order);
}

}  // namespace

void add_layer_forms(Forms& forms) {
  forms.insert({{"conv2d", conv2d},
                {"conv_transpose2d", conv_transpose2d},
                {"batch_norm", batch_norm},
                {"layer_norm", layer_norm},
                {"rms_norm", layer_norm},
                {"group_norm", group_norm},
                {"max_pool2d", max_pool2d},
                {"avg_pool2d", avg_pool2d},
                {"adaptive_avg_pool2d", adaptive_avg_pool2d},
                {"resize", resize},
                {"upsample_nearest", upsample_nearest},
                {"matmul", matmul},
                {"linear", linear},
                {"attention", attention}});
}

}  // namespace berth::onnx
