// What several families of ops share. As in compute.h, nothing here is recorded unless it says so.
#pragma once

#include <optional>

#include "core/op.h"

namespace berth {

// The shape that both broadcast to.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);

Tensor converted(const Tensor& x, DType dtype);
Tensor scalar(const Device& device, float value);

// Whether the device's threads are few and fast, so that each should get one long loop. A GPU's need many short ones.
inline bool has_few_threads(const Device& device) { return device.type() == "CPU"; }

// A packed tensor, seen as [outer, length, inner] around one of its axes.
struct AroundAxis {
  AroundAxis(const Shape& shape, int axis) : length(shape[axis]) {
    for (int i = 0; i < shape.rank(); ++i) (i < axis ? outer : inner) *= i == axis ? 1 : shape[i];
  }

  int64_t outer = 1;
  int64_t length;
  int64_t inner = 1;
};

// Packed `x` in another shape.
inline Tensor reshaped(const Tensor& x, const Shape& shape) { return view(x, shape, packed_strides(shape)); }
// The last two axes, exchanged.
Tensor transposed(const Tensor& x);

// The input of a product, in the dtype that a MixedPrecisionScope asks for. The cast is recorded.
Tensor in_product_dtype(const Tensor& x);
DType product_dtype(const Tensor& x);

// In a MixedPrecisionScope, `x` as float32 if `other` has another floating dtype. The cast is recorded.
Tensor promoted_with(const Tensor& x, const Tensor& other);

// Folds the axes of `x` on which `kept`, which broadcasts to it, has size one. `out` is packed, with kept's elements.
void fold(const Target& out, const Shape& kept, const Tensor& x, kernels::Fold kind = kernels::Fold::kSum,
          float scale = 1);
// Undoes broadcasting: sums `x` down to the shape of the packed `out`.
inline void sum_to(const Target& out, const Tensor& x, float scale = 1) {
  fold(out, out.tensor.shape(), x, kernels::Fold::kSum, scale);
}

// out[..., m, n] = a[..., m, k] * b[..., k, n] + bias[n], where the leading axes of a and b broadcast to out's. The
// rows of `out` are packed. The bias is optional, and is for a single product that does not accumulate.
void multiply(const Target& out, const Tensor& a, const Tensor& b, const Tensor& bias = {});

// A float32 input of that shape, or an undefined tensor for one.
inline Tensor optional_parameter(const Op& op, const Tensor& x, std::string_view role, const Shape& shape) {
  return x.defined() ? op.input(x, role, DType::kFloat32, shape) : x;
}
inline std::optional<Saved> save_optional(const Tensor& x) {
  return x.defined() ? std::optional(Saved(x)) : std::nullopt;
}
inline Tensor restore(const std::optional<Saved>& saved) { return saved ? saved->get() : Tensor(); }

// For an op with that many inputs, whose result is empty.
BackwardFunction zero_gradients(size_t count);

// Integer indices as packed int32 on the op's device, checked as kernels::CheckIndices says.
Tensor index_input(const Op& op, const Tensor& indices, std::string_view role, int64_t size,
                   int64_t ignored = INT64_MIN);

// Makes the next wait for the op's device throw `message` if a value of `x` is outside [low, high]. A "{}" in it stands
// for an int32 value. `used` is an optional count, on the device, of the first values that matter.
void check_range(const Op& op, const Tensor& x, float low, float high, std::string_view message,
                 const int32_t* used = nullptr);

// Advances a state from make_random_state(), and gives the 64 bits that seed one op's random numbers, on its device.
Tensor draw_key(const Op& op, const Tensor& random_state);

// The elements that one call of dropout zeroes, which are the same each time that it is applied.
class DropoutMask {
 public:
  // Advances `random_state`, unless the probability is zero.
  DropoutMask(const Op& op, float probability, const Tensor& random_state);

  bool drops() const { return probability_ > 0; }
  // For a kernel that drops elements itself. The key is on the device, and is null if nothing is dropped.
  float probability() const { return probability_; }
  const uint64_t* key() const { return data<uint64_t>(key_); }
  // Both are packed, and may be the same. Each `part` has a mask of its own.
  void apply(const Target& out, const Tensor& x, uint64_t part = 0) const;

 private:
  float probability_;
  Tensor key_;
};

// Calls write(target) to leave the gradient of an input that has dy's shape and dtype. While that has no memory yet,
// the target is the packed `dy` itself, which is in the cache already. So the caller must be done with `dy`.
template <class Write>
void write_over(const Tensor& dy, Gradients& inputs, size_t input, const Write& write) {
  if (!inputs.needed(input)) return;
  if (inputs.started(input) || !dy.is_contiguous()) return write(inputs.packed_target(input));
  write(Target(dy));
  inputs.give(input, dy);
}

}  // namespace berth
