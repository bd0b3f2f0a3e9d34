// How an activation joins the product before it, on a back end whose library has epilogues. The product defers its
// write, and the activation then launches it.
#pragma once

#include "core/op.h"
#include "kernels/shared/library_kernels.h"

namespace berth {

struct Activated {
  bool is_written = false;
  // If set, `x` may never be written, and the gradient should start from `y`. It lets `y` be evicted while it lives.
  std::shared_ptr<Origin> origin;
};

// Writes y = epilogue(x), if `x` is the result of a product that has yet to run.
Activated activate_in_product(const Tensor& y, const Tensor& x, kernels::Epilogue epilogue);

}  // namespace berth
