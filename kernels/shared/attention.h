// Arguments of the fused attention kernels, which never store the scores. A back end may take them for some problems
// only (Backend::support), and attention() computes the others in blocks, with products and a softmax.
#pragma once

#include "kernels/shared/lane.h"

namespace berth::kernels {

// [samples, heads, tokens, depth], with adjacent values along the depth. Steps count elements.
struct Heads {
  Buffer buffer;
  int64_t sample_step = 0;
  int64_t head_step = 0;
  int64_t token_step = 0;

  // One head, from `token` on.
  Matrix matrix(int64_t sample, int64_t head, int64_t token = 0) const {
    const int64_t first = sample * sample_step + head * head_step + token * token_step;
    return {{static_cast<char*>(buffer.data) + first * size_of(buffer.dtype), buffer.dtype}, token_step};
  }
};

// No size is zero.
struct AttentionShape {
  int64_t samples = 1;
  int64_t heads = 1;
  int64_t key_heads = 1;  // Divides `heads`. Adjacent heads of the queries share one head of keys and values.
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t depth = 1;
  int64_t value_depth = 1;
  bool causal = false;  // Then query i sees keys 0 to offset + i.
  int64_t offset = 0;

  int64_t group() const { return heads / key_heads; }
  int64_t visible_keys(int64_t query) const { return causal && offset + query < keys ? offset + query + 1 : keys; }
};

// y = dropout(softmax(q k' * scale)) v. All Heads have one floating dtype.
struct AttentionForward {
  AttentionShape shape;
  Heads q;
  Heads k;
  Heads v;
  Heads y;
  // Optional and packed [samples, heads, queries]: the log of the sum of exp(score), which the gradient needs.
  float* log_sums = nullptr;
  float scale = 1;  // Above zero.
  // Below one. Which weights it drops follows from the back end, the shape, `key` and `stream`, as in Dropout.
  float dropout = 0;
  const uint64_t* key = nullptr;
  uint32_t stream = 0;
};

// Writes all three gradients. `forward` has run on the same back end.
struct AttentionBackward {
  AttentionForward forward;
  Heads dy;
  Heads dq;
  Heads dk;
  Heads dv;
};

}  // namespace berth::kernels
