// One call of cuDNN's fused attention. Nothing here needs cuDNN.
#pragma once

#include <compare>

#include "kernels/shared/attention.h"

namespace berth::kernels::cuda {

struct AttentionCall {
  AttentionBackward operands;  // The forward pass has no gradients.
  bool is_backward = false;
  bool is_deterministic = true;
  // In scratch memory.
  void* random_offset = nullptr;  // With dropout, an int64 that tells apart the calls that share a key.
  float* products = nullptr;      // Backward: [samples, heads, queries], for the sums of dy * y.
  float* dq_sums = nullptr;       // Backward, unless it is deterministic: dq's shape, packed.
};

// What calls share if they differ only in their sizes, but for the depths, and in their strides.
struct AttentionKind {
  DType dtype = DType::kBFloat16;
  int64_t depth = 0;
  int64_t value_depth = 0;
  bool is_grouped = false;
  bool is_square = false;  // There are as many keys as queries.
  bool causal = false;
  bool has_offset = false;
  bool trains = false;
  bool is_deterministic = false;
  uint32_t dropout_bits = 0;

  auto operator<=>(const AttentionKind&) const = default;
};

inline AttentionKind kind_of(const AttentionCall& call) {
  const AttentionForward& in = call.operands.forward;
  const AttentionShape& shape = in.shape;
  return {in.q.buffer.dtype,           shape.depth,        shape.value_depth, shape.group() > 1,
          shape.queries == shape.keys, shape.causal,       shape.offset != 0, in.log_sums != nullptr,
          call.is_deterministic,       bits_of(in.dropout)};
}

}  // namespace berth::kernels::cuda
