#include "saved.h"

#include <fmt/core.h>

namespace berth {

RecipePtr recipe_of(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  return impl.recipe && !impl.storage->written_since(impl.recipe_version, footprint(x)) ? impl.recipe : nullptr;
}

void set_recipe(const Tensor& x, Recipe recipe) {
  constexpr int kMaxDepth = 4;
  if (recipe.depth > kMaxDepth) return;
  x.impl().recipe = std::make_shared<const Recipe>(std::move(recipe));
  x.impl().recipe_version = x.impl().storage->version();
}

Saved::Saved(const Tensor& x) : device_(x.device()), shape_(x.shape()), dtype_(x.dtype()), recipe_(recipe_of(x)) {
  if (recipe_) return;
  memory_ = x.detach();
  version_ = x.impl().storage->version();
}

Tensor Saved::get() const {
  if (recipe_) {
    Tensor values = allocate(device_, shape_, dtype_);
    recipe_->write(values, 0);
    return values;
  }
  if (memory_.impl().storage->written_since(version_, footprint(memory_))) {
    throw InvalidArgument(fmt::format(
        "backward: the gradient of {} needs a {} {} tensor that was changed in place after the forward pass used it",
        OpLabel::current(), to_string(dtype_), to_string(shape_)));
  }
  return memory_;
}

}  // namespace berth
