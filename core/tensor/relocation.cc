#include "core/tensor/relocation.h"

namespace berth {

void move_with_views(const Op& op, const Tensor& x, const Tensor& memory) {
  constexpr std::string_view kRemedy = "Make the parameter from a copy, as add_parameter() does";
  TensorImpl& own = x.impl();
  const std::shared_ptr<Storage> old_storage = own.storage;
  op.require(!old_storage->is_borrowed(), "the tensor, {}, wraps memory that would no longer follow it. {}", x,
             kRemedy);

  op.require(!old_storage->is_address_taken(),
             "other code has the address of the tensor, {}, which would no longer follow it", x);

  const bool is_packed = x.is_contiguous();
  const Footprint whole = footprint(x);
  std::vector<TensorImpl*> movers;
  bool all_can_follow = true;
  for_each_alias(x, [&](TensorImpl& alias) {
    const Footprint part = footprint(alias);
    all_can_follow &= is_packed
                          ? part.begin >= whole.begin && part.end <= whole.end
                          : alias.offset == own.offset && alias.shape == own.shape && alias.strides == own.strides;
    movers.push_back(&alias);
  });
  op.require(all_can_follow, "the tensor, {}, is a view of another that would no longer follow it. {}", x, kRemedy);

  copy(memory, x);
  note_write(memory);
  const TensorImpl& target = memory.impl();
  const int64_t shift = target.offset - own.offset;
  for (TensorImpl* mover : movers) {
    mover->leave_aliases();
    mover->storage = target.storage;
    mover->offset += shift;
    if (!is_packed) mover->strides = target.strides;
    mover->recipe = nullptr;
    mover->origin.reset();
    mover->join_aliases();
  }
}

void move_gradient(const Op& op, const Tensor& leaf, const Tensor& memory) {
  if (leaf.grad().defined()) return move_with_views(op, leaf.grad(), memory);
  memory.fill(0);
  leaf.impl().node->set_grad(memory);
}

}  // namespace berth
