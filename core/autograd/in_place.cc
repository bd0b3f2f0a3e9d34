#include "core/autograd/in_place.h"

namespace berth {
namespace {

bool is_result(const TensorImpl& x) { return x.node && !x.node->is_leaf(); }

// What a write in a scope that records gradients does to the target's.
Undifferentiable effect_of_write(const Tensor& target, const Tensor& source) {
  if (source.defined() && source.requires_grad()) return Undifferentiable::kCopiedInto;
  if (is_result(target.impl())) return Undifferentiable::kOverwritten;
  const Undifferentiable mark = source.defined() ? source.impl().undifferentiable : Undifferentiable::kNo;
  return mark == Undifferentiable::kInitialValue ? Undifferentiable::kNo : mark;
}

std::string_view explain(Undifferentiable cause) {
  switch (cause) {
    case Undifferentiable::kGradient:
      return "a grad(), and Berth has no second-order gradients. Use grad().detach() where it is meant as a constant, "
             "and finite differences for a gradient penalty";
    case Undifferentiable::kCopiedInto:
      return "a tensor into which copy_from() wrote values that require a gradient, and autograd does not follow "
             "writes in place. Build it with stack(), concat() or where(), or copy from source.detach()";
    case Undifferentiable::kOverwritten:
      return "an op's result that was changed in place, and autograd does not follow writes in place. Use where() "
             "instead of fill() or copy_from()";
    case Undifferentiable::kInitialValue:
      return "a tensor that add_parameter() has copied, and which is not itself trained. Use the value of "
             "add_parameter()'s result, or detach() the tensor if it is meant as a constant";
    case Undifferentiable::kStaleView:
      return "a tensor that was changed through another view of its memory, and autograd follows such a write only for "
             "the tensor that is written. Assign to the whole tensor, as in x[{i, j}] = y, and take views afterwards";
    default:
      return "a buffer that an op wrote through `into`, which lacks that op's gradient. Use the op's result, or "
             "concat() of the results";
  }
}

}  // namespace

void account_for_write(const Op& op, const Tensor& target, const Tensor& source) {
  if (!is_floating(target.dtype())) return;
  const Undifferentiable effect = grad_enabled() ? effect_of_write(target, source) : Undifferentiable::kNo;
  if (effect == Undifferentiable::kNo) {
    // Constants replace all that the target held.
    Undifferentiable& mark = target.impl().undifferentiable;
    if (!target.requires_grad() && mark != Undifferentiable::kGradient) mark = Undifferentiable::kNo;
    return;
  }

  // A leaf's gradient does not depend on where its values came from.
  bool is_leafs = false;
  for_each_alias(target, [&](const TensorImpl& alias) { is_leafs |= alias.node && alias.node->is_leaf(); });
  if (is_leafs) {
    op.require(effect != Undifferentiable::kCopiedInto || !target.requires_grad(),
               "the source and the leaf that it is written to both require a gradient, and autograd does not follow "
               "writes in place. Update parameters in a NoGradScope, or copy from source.detach()");
    return;
  }
  for_each_alias(target, [effect](TensorImpl& alias) {
    if (alias.undifferentiable == Undifferentiable::kNo) alias.undifferentiable = effect;
  });
}

void mark_output_buffer(const Tensor& result) {
  for_each_alias(result, [](TensorImpl& alias) {
    if (!alias.node) alias.undifferentiable = Undifferentiable::kOutputBuffer;
  });
}

void require_differentiable(const Op& op, const Tensor& root) {
  const Undifferentiable cause = root.impl().undifferentiable;
  op.require(cause == Undifferentiable::kNo, "the tensor depends on {}", explain(cause));
}

}  // namespace berth
