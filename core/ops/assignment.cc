// Assigning to part of a tensor, and arithmetic in place.
//
// Autograd follows these by giving the written tensor a new node, whose inputs are its old node and the values. Other
// views of the memory keep nodes that no longer describe it, so they are marked as Undifferentiable.
#include "berth/core/ops/indexing.h"
#include "berth/placement/scope.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/operand.h"
#include "core/ops/selection.h"

namespace berth {
namespace {

using kernels::Operator;

void refuse_leaf(const Op& op, const Tensor& x) {
  if (!x.requires_grad() || !grad_enabled()) return;
  bool is_leafs = false;
  for_each_alias(x, [&](const TensorImpl& alias) { is_leafs |= alias.node && alias.node->is_leaf(); });
  op.require(!is_leafs,
             "the tensor is a leaf that requires a gradient, or a view of one. Update parameters in a NoGradScope");
}

// The op is on x's device.
void assign(const Op& op, const Tensor& x, const Selection& part, const Operand& operand, bool add) {
  const Tensor values = operand_as(op, operand, x.dtype());
  refuse_leaf(op, x);
  part.write(op, x, values, add);
  if (!Op::records({x, values})) return;

  TensorImpl& impl = x.impl();
  impl.origin.reset();
  impl.recipe.reset();
  impl.is_into = false;
  op.record(x, {x, values}, [part, add](const Tensor& dy, Gradients& inputs) {
    const DeviceScope on(dy.device());
    if (inputs.needed(1)) sum_to(inputs.packed_target(1), part.read(dy));
    if (inputs.needed(0) && !add) {
      part.write(Op("assign", dy.device()), dy, scalar_of(dy.device(), 0, dy.dtype()), false);
    }
    inputs.give(0, dy);
  });
  const bool brings_gradient = values.requires_grad() || values.impl().undifferentiable != Undifferentiable::kNo;
  const NoGradScope no_grad;
  for_each_alias(part.view_of(internal_view(x)), [&](TensorImpl& alias) {
    const bool is_stale = alias.node ? !alias.node->is_leaf() : brings_gradient;
    if (&alias != &impl && is_stale && alias.undifferentiable == Undifferentiable::kNo) {
      alias.undifferentiable = Undifferentiable::kStaleView;
    }
  });
}

// The tensor that the temporary `x` was taken from by []. Undefined if that is gone, or if a variable holds `x` too, as
// the write is then meant for that.
Tensor source_of(const Tensor& x) {
  const Subscript* const subscript = x.impl().subscript.get();
  return subscript != nullptr && subscript->result.use_count() == 1 ? Tensor(subscript->source.lock()) : Tensor();
}

void assign_to_temporary(const Tensor& x, const Operand& values) {
  const Tensor source = source_of(x);
  if (!source.defined()) return assign(Op("assign", x.device()), x, {}, values, false);
  assign(Op("assign", source.device()), source, x.impl().subscript->selection, values, false);
}

// Whether no user can see x's memory but through `x`.
bool is_alone(const Tensor& x) {
  const Storage& storage = *x.impl().storage;
  if (storage.is_exposed() || storage.is_output_buffer() || storage.use() != MemoryUse::kActivations) return false;
  int count = 0;
  for_each_alias(x, [&count](const TensorImpl& /*alias*/) { ++count; });
  return count == 1;
}

// Makes every handle of `x` one of `y`. What ops have saved of the old memory stays valid.
void replace(const Tensor& x, const Tensor& y) {
  TensorImpl& to = x.impl();
  const TensorImpl& from = y.impl();
  to.leave_aliases();
  to.storage = from.storage;
  to.offset = from.offset;
  to.strides = from.strides;
  to.node = from.node;
  to.undifferentiable = from.undifferentiable;
  to.recipe = from.recipe;
  to.recipe_version = from.recipe_version;
  to.origin = from.origin;
  to.subscript.reset();
}

std::string_view name_of(Operator kind) {
  constexpr std::string_view kNames[] = {"+=", "-=", "*=", "/="};
  return kNames[static_cast<int>(kind)];
}

void check_operand(const Op& op, Operator kind, const Tensor& x, const Operand& b) {
  const bool is_float = b.tensor != nullptr ? is_floating(b.tensor->dtype()) : !b.is_integer;
  op.require(is_floating(x.dtype()) || (!is_float && kind != Operator::kDivide),
             "the tensor is {}, which cannot hold a floating result", x);
  if (b.tensor == nullptr) return;
  op.require(broadcast_strides(*b.tensor, x.shape()).has_value(), "shape {} does not broadcast to {}",
             b.tensor->shape(), x.shape());
}

// In new memory, with x's dtype and device. With `will_overwrite`, the gradient does not need x's memory.
Tensor result_of(Operator kind, const Tensor& x, Operand b, bool will_overwrite) {
  const DeviceScope on(x.device());
  const bool copies = will_overwrite && b.tensor != nullptr &&
                      (kind == Operator::kMultiply || kind == Operator::kDivide) && Op::records({x, *b.tensor});
  Tensor a = copies ? x.clone() : x;
  Tensor other;
  if (b.tensor != nullptr) {
    other = copies && overlap(*b.tensor, x) ? b.tensor->clone() : *b.tensor;
    // As in PyTorch, two floating dtypes meet in float32.
    if (is_floating(other.dtype()) && other.dtype() != a.dtype()) {
      a = cast(a, DType::kFloat32);
      other = cast(other, DType::kFloat32);
    }
    b = other;
  }
  return cast(kind == Operator::kAdd        ? a + b
              : kind == Operator::kSubtract ? a - b
              : kind == Operator::kMultiply ? a * b
                                            : a / b,
              x.dtype());
}

// One kernel, for a floating `x` whose elements share no memory.
void compute_in_place(const Op& op, Operator kind, const Tensor& x, const Operand& b) {
  Tensor other = b.tensor != nullptr ? op.input(*b.tensor, "b") : scalar_of(op.device(), b, DType::kFloat32);
  if (overlap(other, x)) other = clone(other);
  note_write(x);
  compute(x, kernels::Arithmetic{kind}, x, other);
}

void update(Operator kind, const Tensor& x, const Operand& b) {
  const Op op(name_of(kind), x.device());
  check_operand(op, kind, x, b);
  const bool is_followed = is_tracing_ops() || Op::records({x, b.tensor != nullptr ? *b.tensor : x});
  if (!is_followed && is_floating(x.dtype()) && is_matrix(x)) return compute_in_place(op, kind, x, b);
  refuse_leaf(op, x);
  if (is_followed && is_alone(x)) {
    replace(x, result_of(kind, x, b, false));
  } else {
    assign(op, x, {}, result_of(kind, x, b, true), false);
  }
}

void update_temporary(Operator kind, const Tensor& x, const Operand& b) {
  const Tensor source = source_of(x);
  const bool is_followed = Op::records({x, b.tensor != nullptr ? *b.tensor : x});
  if (!source.defined() || (!is_followed && x.impl().subscript->selection.is_view())) return update(kind, x, b);
  check_operand(Op(name_of(kind), x.device()), kind, x, b);
  assign_to_temporary(x, result_of(kind, x, b, true));
}

// For a trace. Numbers, slices and markers are left undefined.
std::vector<Tensor> traced_indices(const std::vector<TensorIndex>& indices) {
  std::vector<Tensor> tensors;
  tensors.reserve(indices.size());
  for (const TensorIndex& index : indices) tensors.push_back(index.tensor);
  return tensors;
}

Tensor put(const Tensor& x, const std::vector<TensorIndex>& indices, const Tensor& values, bool accumulate) {
  BERTH_TRACE_OP("index_put", put(x, indices, values, accumulate), x, values, traced_indices(indices), accumulate);
  Tensor y = x.clone();
  const Op op("index_put", y.device());
  assign(op, y, Selection(op, y, indices), values, accumulate);
  return y;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-unhandled-self-assignment): copying a tensor onto itself changes nothing.
void Tensor::operator=(const Tensor& values) && { assign_to_temporary(*this, values); }
void Tensor::assign_integer(int64_t value) const { assign_to_temporary(*this, value); }
void Tensor::assign_real(double value) const { assign_to_temporary(*this, value); }

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): a temporary takes the overloads below.
const Tensor& operator+=(const Tensor& x, Operand b) {
  update(Operator::kAdd, x, b);
  return x;
}
const Tensor& operator-=(const Tensor& x, Operand b) {
  update(Operator::kSubtract, x, b);
  return x;
}
const Tensor& operator*=(const Tensor& x, Operand b) {
  update(Operator::kMultiply, x, b);
  return x;
}
const Tensor& operator/=(const Tensor& x, Operand b) {
  update(Operator::kDivide, x, b);
  return x;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)
void operator+=(Tensor&& x, Operand b) { update_temporary(Operator::kAdd, x, b); }
void operator-=(Tensor&& x, Operand b) { update_temporary(Operator::kSubtract, x, b); }
void operator*=(Tensor&& x, Operand b) { update_temporary(Operator::kMultiply, x, b); }
void operator/=(Tensor&& x, Operand b) { update_temporary(Operator::kDivide, x, b); }

Tensor index_put(const Tensor& x, const std::vector<TensorIndex>& indices, Operand values, bool accumulate) {
  const Tensor source = operand_as(Op("index_put", x.device()), values, x.dtype());
  // One value under one mask needs no wait for the device.
  Tensor mask = indices.size() == 1 ? indices[0].tensor : Tensor();
  const bool is_fill = !accumulate && source.rank() == 0 && mask.defined() && is_mask(mask.dtype()) &&
                       mask.rank() <= x.rank() &&
                       std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin());
  if (!is_fill) return put(x, indices, source, accumulate);
  while (mask.rank() < x.rank()) mask = unsqueeze(mask, -1);
  return masked_fill(x, mask, source);
}

}  // namespace berth
