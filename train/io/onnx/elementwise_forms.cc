// The ONNX forms of elementwise ops and reductions. They work in whatever order their input has.
#include <cmath>
#include <numbers>

#include "train/io/onnx/converter.h"

namespace berth::onnx {
namespace {

// For an op of one input. make(converter, graph, x) gives the result, from x in the result's dtype.
template <class Make>
Form unary(Make make) {
  return
      [make](Converter& c) { c.set_result(make(c, c.graph(), c.input(0, c.order(0), c.result().dtype)), c.order(0)); };
}

Form unary_node(const char* type) {
  return unary([type](Converter& /*c*/, Graph& g, const Value& x) { return g.node(type, {x}); });
}

Form unary_with_alpha(const char* type) {
  return unary([type](Converter& c, Graph& g, const Value& x) {
    return g.node(type, {x}, {{"alpha", static_cast<float>(c.number(0))}});
  });
}

Value hard_sigmoid(Graph& g, const Value& x) {
  return g.node("HardSigmoid", {x}, {{"alpha", 1 / 6.0F}, {"beta", 0.5F}});
}

// x * (1 + gate) / 2
Value gelu(Graph& g, const Value& x, const Value& gate) {
  return g.node("Mul", {g.node("Mul", {x, g.node("Add", {gate, g.scalar(1)})}), g.scalar(0.5)});
}

void add_unary_forms(Forms& forms) {
  for (const auto& [op, type] : {std::pair{"abs", "Abs"},
                                 {"exp", "Exp"},
                                 {"log", "Log"},
                                 {"sqrt", "Sqrt"},
                                 {"relu", "Relu"},
                                 {"sigmoid", "Sigmoid"},
                                 {"softplus", "Softplus"},
                                 {"tanh", "Tanh"},
                                 {"sin", "Sin"},
                                 {"cos", "Cos"},
                                 {"atan", "Atan"},
                                 {"erf", "Erf"},
                                 {"floor", "Floor"},
                                 {"ceil", "Ceil"},
                                 {"round", "Round"},
                                 {"sign", "Sign"}}) {
    forms[op] = unary_node(type);
  }
  forms["cast"] = forms["to"] = forms["contiguous"] = forms["clone"] =
      unary([](Converter& /*c*/, Graph& /*g*/, const Value& x) { return x; });
  forms["rsqrt"] =
      unary([](Converter& /*c*/, Graph& g, const Value& x) { return g.node("Reciprocal", {g.node("Sqrt", {x})}); });
  forms["log1p"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Log", {g.node("Add", {x, g.scalar(1)})});
  });
  forms["expm1"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Sub", {g.node("Exp", {x}), g.scalar(1)});
  });
  forms["trunc"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Mul", {g.node("Sign", {x}), g.node("Floor", {g.node("Abs", {x})})});
  });
  forms["leaky_relu"] = unary_with_alpha("LeakyRelu");
  forms["elu"] = unary_with_alpha("Elu");
  forms["pow"] = unary([](Converter& c, Graph& g, const Value& x) {
    return g.node("Pow", {x, g.scalar(c.number(0))});
  });
  forms["clamp"] = unary([](Converter& c, Graph& g, const Value& x) {
    return g.node("Clip", {x, g.scalar(c.number(0)), g.scalar(c.number(1))});
  });
  forms["relu6"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Clip", {x, g.scalar(0), g.scalar(6)});
  });
  forms["silu"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Mul", {x, g.node("Sigmoid", {x})});
  });
  forms["hardsigmoid"] = unary([](Converter& /*c*/, Graph& g, const Value& x) { return hard_sigmoid(g, x); });
  forms["hardswish"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return g.node("Mul", {x, hard_sigmoid(g, x)});
  });
  forms["gelu"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    return gelu(g, x, g.node("Erf", {g.node("Div", {x, g.scalar(std::numbers::sqrt2)})}));
  });
  forms["gelu_tanh"] = unary([](Converter& /*c*/, Graph& g, const Value& x) {
    const Value cubic = g.node("Add", {x, g.node("Mul", {g.node("Pow", {x, g.scalar(3)}), g.scalar(0.044715)})});
    return gelu(g, x, g.node("Tanh", {g.node("Mul", {cubic, g.scalar(std::sqrt(2 / std::numbers::pi))})}));
  });
  forms["affine"] = unary([](Converter& c, Graph& g, Value x) {
    if (c.number(0) != 1) x = g.node("Mul", {x, g.scalar(c.number(0))});
    return c.number(1) != 0 ? g.node("Add", {x, g.scalar(c.number(1))}) : x;
  });
  for (const auto& [op, type] : {std::pair{"softmax", "Softmax"}, {"log_softmax", "LogSoftmax"}}) {
    forms[op] = unary([type](Converter& c, Graph& g, const Value& x) {
      return g.node(type, {x}, {{"axis", position_of(c.order(0), c.integers(0, 1)[0])}});
    });
  }
}

// Berth's masks are bytes.
Value as_bool(Converter& c, int input, const Order& order) { return c.graph().cast(c.input(input, order), kBool); }

// The dtype in which ONNX's operators compare or fold these without loss.
DType common_dtype(DType a, DType b) {
  if (is_floating(a) || is_floating(b)) return DType::kFloat32;
  return a == DType::kInt64 || b == DType::kInt64 ? DType::kInt64 : DType::kInt32;
}

void atan2(Converter& c) {
  const Order order = c.elementwise_order();
  Graph& g = c.graph();
  const Value y = c.input(0, order);
  const Value x = c.input(1, order);
  const Value zero = g.scalar(0);
  const Value angle = g.node("Atan", {g.node("Where", {g.node("Equal", {y, zero}), zero, g.node("Div", {y, x})})});
  const Value half_turn =
      g.node("Where", {g.node("Less", {y, zero}), g.scalar(-std::numbers::pi), g.scalar(std::numbers::pi)});
  c.set_result(g.node("Where", {g.node("Less", {x, zero}), g.node("Add", {angle, half_turn}), angle}), order);
}

Form comparison(const char* type, bool negated = false) {
  return [=](Converter& c) {
    const Order order = c.elementwise_order();
    const DType dtype = common_dtype(c.info(0).dtype, c.info(1).dtype);
    const Value truth = c.graph().node(type, {c.input(0, order, dtype), c.input(1, order, dtype)});
    c.set_result(c.graph().cast(negated ? c.graph().node("Not", {truth}) : truth, kUInt8), order);
  };
}

void add_binary_forms(Forms& forms) {
  for (const auto& [op, type] : {std::pair{"add", "Add"},
                                 {"subtract", "Sub"},
                                 {"multiply", "Mul"},
                                 {"divide", "Div"},
                                 {"maximum", "Max"},
                                 {"minimum", "Min"}}) {
    forms[op] = [type](Converter& c) {
      const Order order = c.elementwise_order();
      const DType dtype = c.result().dtype;
      c.set_result(c.graph().node(type, {c.input(0, order, dtype), c.input(1, order, dtype)}), order);
    };
  }
  forms["equal"] = forms["logical_not"] = forms["isinf"] = comparison("Equal");
  forms["not_equal"] = forms["isnan"] = comparison("Equal", true);
  forms["atan2"] = atan2;
  forms["less"] = forms["isfinite"] = comparison("Less");
  forms["less_equal"] = comparison("LessOrEqual");
  forms["greater"] = comparison("Greater");
  forms["greater_equal"] = comparison("GreaterOrEqual");
  for (const auto& [op, type] : {std::pair{"logical_and", "And"}, {"logical_or", "Or"}}) {
    forms[op] = [type](Converter& c) {
      const Order order = c.elementwise_order();
      const Value truth = c.graph().node(type, {as_bool(c, 0, order), as_bool(c, 1, order)});
      c.set_result(c.graph().cast(truth, element_type(c.result().dtype)), order);
    };
  }
  forms["where"] = [](Converter& c) {
    const Order order = c.elementwise_order();
    const DType dtype = common_dtype(c.result().dtype, c.result().dtype);
    const Value y = c.graph().node("Where", {as_bool(c, 0, order), c.input(1, order, dtype), c.input(2, order, dtype)});
    c.set_result(c.result().dtype == DType::kBool ? c.graph().cast(y, kBool) : y, order);
  };
}

// The op's numbers are whether it keeps the axes, a parameter, and then the axes. make(converter, graph, x, the axes'
// positions, whether to keep them) gives the result.
template <class Make>
Form reduction(Make make) {
  return [make](Converter& c) {
    const Order order = c.order(0);
    const bool keeps = c.number(0) != 0;
    Ints positions;
    for (const int64_t axis : c.integers(2, static_cast<int>(c.op().numbers.size()) - 2)) {
      positions.push_back(position_of(order, axis));
    }
    Order left;
    for (int i = 0; i < order.rank(); ++i) {
      const auto is_earlier = [&](int64_t folded) { return order[static_cast<int>(folded)] < order[i]; };
      if (std::ranges::count(positions, i) == 0)
        left.push_back(order[i] - std::ranges::count_if(positions, is_earlier));
    }
    if (positions.empty() && order.rank() > 0) c.refuse("it got no axes");
    const Value x = c.input(0, order, common_dtype(c.info(0).dtype, c.result().dtype));
    const Value y = positions.empty() ? x : make(c, c.graph(), x, positions, int64_t{keeps});
    const ElementType type = element_type(c.result().dtype);
    c.set_result(type == kFloat32 ? y : c.graph().cast(y, type), keeps ? order : left);
  };
}

void add_reduction_forms(Forms& forms) {
  forms["sum"] = reduction([](Converter& /*c*/, Graph& g, const Value& x, const Ints& axes, int64_t keeps) {
    return g.node("ReduceSum", {x, g.ints(axes)}, {{"keepdims", keeps}});
  });
  for (const auto& [op, type] : {std::pair{"mean", "ReduceMean"},
                                 {"max", "ReduceMax"},
                                 {"min", "ReduceMin"},
                                 {"prod", "ReduceProd"},
                                 {"logsumexp", "ReduceLogSumExp"}}) {
    forms[op] = reduction([type](Converter& /*c*/, Graph& g, const Value& x, const Ints& axes, int64_t keeps) {
      return g.node(type, {x}, {{"axes", axes}, {"keepdims", keeps}});
    });
  }
  for (const auto& [op, type] : {std::pair{"argmax", "ArgMax"}, {"argmin", "ArgMin"}}) {
    forms[op] = reduction([type](Converter& /*c*/, Graph& g, const Value& x, const Ints& axes, int64_t keeps) {
      return g.node(type, {x}, {{"axis", axes[0]}, {"keepdims", keeps}});
    });
  }
  forms["var"] = reduction([](Converter& c, Graph& g, const Value& x, const Ints& axes, int64_t keeps) {
    const Value centred = g.node("Sub", {x, g.node("ReduceMean", {x}, {{"axes", axes}})});
    const Value squares = g.node("ReduceSumSquare", {centred}, {{"axes", axes}, {"keepdims", keeps}});
    const Value count = g.node("Div", {g.node("Size", {x}), g.node("Size", {squares})});
    return g.node("Div", {squares, g.node("Relu", {g.node("Sub", {g.cast(count, kFloat32), g.scalar(c.number(1))})})});
  });
}

}  // namespace

void add_elementwise_forms(Forms& forms) {
  add_unary_forms(forms);
  add_binary_forms(forms);
  add_reduction_forms(forms);
}

}  // namespace berth::onnx
