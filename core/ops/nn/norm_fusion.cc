#include "core/ops/nn/norm_fusion.h"

namespace berth {

bool defer_residual_sum(const Tensor& y, const Tensor& a, const Tensor& b) {
  const auto fits = [&y](const Tensor& x) { return is_floating(x.dtype()) && x.shape() == y.shape() && is_matrix(x); };
  if (a.dtype() == b.dtype() || y.dtype() != DType::kFloat32 || y.rank() < 2 || !fits(a) || !fits(b)) return false;
  auto sum = std::make_shared<PendingSum>();
  sum->a = internal_view(a);
  sum->b = internal_view(b);
  const auto write = [sum](const Tensor& out) {
    const Op op("add", out.device());
    compute(out, kernels::Arithmetic{kernels::Operator::kAdd}, sum->a, sum->b);
  };
  DeferredWrite::defer(y, std::array{sum->a, sum->b}, write, sum);
  return true;
}

Tensor rounded_by_norm(const Tensor& x, DType dtype) {
  const auto [write, norm] = DeferredWrite::find<PendingNorm>(x);
  if (!norm || norm->rounded.dtype() != dtype) return {};
  const Op op("cast", x.device());
  Tensor result = norm->rounded.detach();
  if (!Op::records({x})) return result;
  // A view of the whole result has another node, which expects float32.
  const Node* const node = x.impl().node.get();
  const bool is_norm = node != nullptr && (node->op == "layer_norm" || node->op == "rms_norm");
  op.record(result, {x}, [is_norm](const Tensor& dy, Gradients& inputs) {
    is_norm && !inputs.started(0) && inputs.completes(0) ? inputs.give(0, dy) : copy(inputs.target(0), dy);
  });
  return result;
}

}  // namespace berth
