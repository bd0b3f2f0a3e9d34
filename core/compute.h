// The building blocks of ops and their gradients. They run on their output's device, check nothing and record nothing.
#pragma once

#include <span>

#include "core/tensor/tensor_impl.h"
#include "kernels/shared/elementwise/elementwise.h"
#include "kernels/shared/reduction/reductions.h"
#include "runtime/launch.h"

namespace berth {

// A tensor to write, or to add to.
struct Target {
  Target() = default;
  Target(Tensor tensor, bool accumulate = false)  // NOLINT(google-explicit-constructor)
      : tensor(std::move(tensor)), accumulate(accumulate) {}

  Tensor tensor;
  bool accumulate = false;
};

// Describes `out` and the inputs, broadcast to it, with as few axes as their strides allow.
kernels::MapKernel lay_out(const Tensor& out, std::span<const Tensor* const> inputs, kernels::RowAxes& axes,
                           kernels::Strided& out_operand, kernels::Strided* input_operands);

template <class F, class... Inputs>
void compute(const Target& out, F function, const Inputs&... inputs) {
  static_assert(sizeof...(inputs) == F::kInputs);
  if (out.tensor.numel() == 0) return;
  using Function = kernels::KernelFunction<F>;
  kernels::Elementwise<Function> kernel{.function = Function(function), .accumulate = out.accumulate};
  const std::array<const Tensor*, F::kInputs> list{&inputs...};
  static_cast<kernels::MapKernel&>(kernel) = lay_out(out.tensor, list, kernel.axes, kernel.out, kernel.inputs);
  runtime::launch(out.tensor.device(), kernel);
}

// An int32 tensor labelled float32, which kernels then carry without rounding. Any other is given back.
Tensor as_bits(const Tensor& x);
// The low or the high halves of an int64 tensor's elements, as an int32 view.
Tensor halves(const Tensor& x, bool high);
// Broadcasts and converts. Both are on one device, and do not overlap.
void copy(const Target& out, const Tensor& from);
// These keep every digit that the dtype can hold.
void fill(const Tensor& out, double value);
void fill_integer(const Tensor& out, int64_t value);
// Does nothing to a target that accumulates, and so makes any target ready to.
void clear(const Target& out);

// Unlike Tensor::clone(), it is not recorded.
Tensor clone(const Tensor& x);
// These copy only if they must.
Tensor as_packed(const Tensor& x);
Tensor as_matrix(const Tensor& x);
// A packed copy on another device.
Tensor transfer(const Tensor& x, const Device& device);
// Float32 weights as the 16-bit operand of a product. The copy of an optimizer's parameters is kept, and is refreshed
// by its update. Gives `weights` itself if that has the dtype.
Tensor rounded(const Tensor& weights, DType dtype);

// `out` is packed, with an element for each column of `x`.
void sum_rows(const Target& out, const Tensor& x, kernels::Term term = kernels::Term::kValue, float scale = 1);
// `out` has one element, and there is at least one tensor.
void sum_all(const Target& out, std::span<const Tensor> tensors, kernels::Term term);

}  // namespace berth
