#pragma once

#include "core/compute.h"
#include "kernels/shared/elementwise/integers.h"

namespace berth {

// As compute(), and exact for operands of any integer dtypes.
inline void compute_integers(const Tensor& out, const kernels::IntegerOp& function,
                             std::initializer_list<const Tensor*> inputs) {
  if (out.numel() == 0) return;
  kernels::IntegerElementwise kernel{.function = function, .input_count = static_cast<int>(inputs.size())};
  static_cast<kernels::MapKernel&>(kernel) = lay_out(out, inputs, kernel.axes, kernel.out, kernel.inputs);
  runtime::launch(out.device(), kernel);
}

}  // namespace berth
