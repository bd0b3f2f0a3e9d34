#pragma once

#include <optional>

#include "berth/core/tensor.h"

namespace berth {

// A logit of minus infinity gets no weight. If all along the axis are, the results are NaN.
Tensor softmax(const Tensor& x, int axis = -1);
Tensor log_softmax(const Tensor& x, int axis = -1);

struct AttentionOptions {
  // Broadcasts to [..., queries, keys]. A uint8 one is true where a query may attend. A floating one is added to the
  // scores, and can have a gradient.
  Tensor mask;
  bool causal = false;         // Query i sees only keys 0 to offset + i.
  std::optional<float> scale;  // By default 1 / sqrt(depth).
  // Drops attention weights, as dropout() does, but that the choice differs between kinds of device.
  float dropout = 0;
  Tensor random_state;
  // For a causal mask: how many keys come before the first query's own, such as those of a key-value cache.
  int64_t offset = 0;
};

// softmax(q k' * scale + mask) v, for q[..., queries, depth], k[..., keys, depth] and v[..., keys, values] with the
// same leading axes and dtype. A query that may attend to nothing gives zeros. Memory does not grow with queries times
// keys, as backward() computes the scores again.
//
// From four axes on, the third from the end counts heads, and k and v may have a divisor of q's heads. Adjacent heads
// of q then share one of theirs, as in grouped-query attention.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

}  // namespace berth
