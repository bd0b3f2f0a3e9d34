// The two ways to compute attention(): in a back end's fused kernels, or in blocks of products and a softmax.
#pragma once

#include "core/ops/building_blocks.h"
#include "kernels/shared/attention.h"

namespace berth {

// The checked options of one call.
struct AttentionSettings {
  float scale;
  bool causal;
  int64_t offset;
  DropoutMask dropout;
};

// [N, heads, tokens, depth] is stored token by token, so that joining the heads afterwards copies nothing.
Tensor allocate_by_token(const Device& device, const Shape& shape, DType dtype);

inline Shape with_last(Shape shape, int64_t size) {
  shape[-1] = size;
  return shape;
}

// Both record their gradient. The first gives an undefined tensor if the back end does not take the problem.
Tensor fused_attention(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionSettings& settings);
// The three have the same leading axes. `added` is an optional floating mask.
Tensor attention_in_blocks(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added,
                           const AttentionSettings& settings);

}  // namespace berth
