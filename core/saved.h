// What an op keeps of a tensor for its gradient: the memory, or a recipe that computes the values again.
#pragma once

#include <functional>

#include "tensor_impl.h"

namespace berth {

struct Recipe {
  // Fills the matrix `out` with as many of the tensor's channels as it has, from `first_channel` on.
  std::function<void(const Tensor& out, int64_t first_channel)> write;
  // The longest chain of kernels that write() runs.
  int depth = 1;
};
using RecipePtr = std::shared_ptr<const Recipe>;

// Null unless `x` has a recipe and has not been written since.
RecipePtr recipe_of(const Tensor& x);
// Does nothing if the chain is so long that keeping the memory is the better bargain.
void set_recipe(const Tensor& x, Recipe recipe);

class Saved {
 public:
  // Keeps the recipe if there is one, and otherwise the memory.
  explicit Saved(const Tensor& x);
  // Keeps the memory.
  static Saved memory(const Tensor& x) { return Saved(x.detach()); }

  // Throws InvalidArgument if the values have been changed in place.
  Tensor get() const;

 private:
  Device device_;
  Shape shape_;
  DType dtype_;
  RecipePtr recipe_;
  Tensor memory_;
  uint64_t version_ = 0;
};

}  // namespace berth
