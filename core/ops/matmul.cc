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

Tensor product(const Tensor& a, const Tensor& b) {
  Tensor result = allocate(a.device(), {a.shape()[0], b.shape()[1]}, a.dtype());
  multiply(result, a, rounded(b, a.dtype()));
  return result;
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
  Tensor result = product(left, right);
  if (!Op::records({left, right})) return result;

  const Saved saved_a(left);
  const Saved saved_b(right);
  Sources sources = saved_a.sources();
  for (const auto& source : saved_b.sources()) sources.push_back(source);
  const auto origin = set_origin(result, {[=] { return product(saved_a.get(), saved_b.get()); }, sources,
                                          static_cast<double>(a.numel()) * static_cast<double>(b.shape()[1])});
  op.record(result, {left, right}, [a = saved_a, b = saved_b, origin](const Tensor& dy, Gradients& inputs) {
    if (inputs.needed(0)) multiply(inputs.matrix_target(0), dy, transposed(rounded(b.get(), dy.dtype())));
    if (inputs.needed(1)) multiply(inputs.matrix_target(1), transposed(a.get()), dy);
  });
  return result;
}

}  // namespace berth
