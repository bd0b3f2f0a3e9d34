#include "berth/core/ops/reduction.h"

#include "op.h"

namespace berth {
namespace {

Tensor total(OpName name, const Tensor& input, bool average) {
  const Op op(name, input);
  const Tensor x = op.floating_input(input, "x");
  const float scale = average ? 1 / static_cast<float>(x.numel()) : 1;
  Tensor y = op.output({}, DType::kFloat32);
  sum_all(y, x, kernels::Term::kValue, scale);
  if (Op::records({x})) {
    op.record(y, {x},
              [scale](const Tensor& dy, Gradients& inputs) { compute(inputs.target(0), kernels::Affine{scale}, dy); });
  }
  return y;
}

}  // namespace

Tensor sum(const Tensor& x) { return total({"sum", "Sum"}, x, false); }
Tensor mean(const Tensor& x) { return total({"mean", "Mean"}, x, true); }

}  // namespace berth
