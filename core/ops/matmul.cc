#include "berth/core/ops/matmul.h"

#include "op.h"

namespace berth {
namespace {

Tensor transposed(const Tensor& x) { return permuted(x, {1, 0}); }

// The tensor as it lies in memory, and whether that is its transpose.
std::pair<Tensor, bool> stored(const Tensor& x) {
  if (!is_matrix(x) && is_matrix(transposed(x))) return {transposed(x), true};
  return {as_matrix(x), false};
}

// `out` is a matrix.
void multiply(const Target& out, const Tensor& a, const Tensor& b) {
  if (out.tensor.numel() == 0 || a.numel() == 0) return clear(out);
  const auto [left, transpose_a] = stored(a);
  const auto [right, transpose_b] = stored(b);
  a.device().launch(kernels::Matmul{a.shape()[0], b.shape()[1], a.shape()[1], matrix(left), matrix(right),
                                    matrix(out.tensor), transpose_a, transpose_b, out.accumulate});
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, std::string_view name) {
  const Op op({"matmul", "MatMul"}, a, name);
  const Tensor left = op.floating_input(a, "a");
  const Tensor right = op.floating_input(b, "b");
  op.require(a.rank() == 2 && b.rank() == 2 && a.shape()[1] == b.shape()[0],
             "got shapes {} and {}, expected [m, k] and [k, n]", a.shape(), b.shape());
  op.require(b.dtype() == a.dtype() || b.dtype() == DType::kFloat32, "b is {}, expected a's {} or float32", b,
             a.dtype());
  Tensor product = op.output({a.shape()[0], b.shape()[1]}, a.dtype());
  multiply(product, left, rounded(right, a.dtype()));
  if (!Op::records({left, right})) return product;

  op.record(product, {left, right}, [a = Saved(left), b = Saved(right)](const Tensor& dy, Gradients& inputs) {
    if (inputs.needed(0)) multiply(inputs.matrix_target(0), dy, transposed(rounded(b.get(), dy.dtype())));
    if (inputs.needed(1)) multiply(inputs.matrix_target(1), transposed(a.get()), dy);
  });
  return product;
}

}  // namespace berth
