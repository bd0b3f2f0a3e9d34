#include "core/ops/building_blocks.h"

#include <utility>

#include "berth/core/ops/layout.h"
#include "berth/core/ops/precision.h"
#include "core/ops/nn/norm_fusion.h"

namespace berth {
namespace {

thread_local const MixedPrecisionScope* innermost_precision = nullptr;

}  // namespace

MixedPrecisionScope::MixedPrecisionScope(std::optional<DType> dtype) : dtype_(dtype), outer_(innermost_precision) {
  if (dtype && !is_floating(*dtype)) {
    throw InvalidArgument(fmt::format("MixedPrecisionScope: got {}, expected a floating dtype", *dtype));
  }
  innermost_precision = this;
}

MixedPrecisionScope::~MixedPrecisionScope() { innermost_precision = outer_; }

const MixedPrecisionScope* MixedPrecisionScope::innermost() { return innermost_precision; }

DType product_dtype(const Tensor& x) {
  if (innermost_precision == nullptr || x.dtype() != DType::kFloat32) return x.dtype();
  return innermost_precision->dtype().value_or(x.device().fast_dtype());
}

Tensor in_product_dtype(const Tensor& x) {
  const DType dtype = product_dtype(x);
  if (dtype == x.dtype()) return x;
  const Tensor written = rounded_by_norm(x, dtype);
  return written.defined() ? written : cast(x, dtype);
}

Tensor promoted_with(const Tensor& x, const Tensor& other) {
  if (innermost_precision == nullptr || !x.defined() || !other.defined()) return x;
  return is_floating(x.dtype()) && is_floating(other.dtype()) && x.dtype() != other.dtype() ? cast(x, DType::kFloat32)
                                                                                            : x;
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  Shape shape = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    if (a[axis] != b[axis] && a[axis] != 1 && b[axis] != 1) return std::nullopt;
    shape[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return shape;
}

Tensor converted(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor result = allocate(x.device(), x.shape(), dtype);
  copy(result, x);
  return result;
}

Tensor scalar(const Device& device, float value) {
  Tensor result = allocate(device, {}, DType::kFloat32);
  compute(result, kernels::Fill{value});
  return result;
}

BackwardFunction zero_gradients(size_t count) {
  return [count](const Tensor& /*dy*/, Gradients& inputs) {
    for (size_t i = 0; i < count; ++i) {
      if (inputs.needed(i)) clear(inputs.target(i));
    }
  };
}

Tensor transposed(const Tensor& x) {
  Shape shape = x.shape();
  Shape strides = x.strides();
  std::swap(shape[-1], shape[-2]);
  std::swap(strides[-1], strides[-2]);
  return view(x, shape, strides);
}

}  // namespace berth
