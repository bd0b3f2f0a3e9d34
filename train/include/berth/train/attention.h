// Attention layers with PyTorch's tensor names and initialisation. Sequences are [N, tokens, width], as with
// batch_first.
#pragma once

#include <memory>
#include <utility>

#include "berth/core/ops/elementwise.h"
#include "berth/train/layers.h"

namespace berth::nn {

// As in PyTorch's layers, and unlike in attention(), a uint8 mask is true where attention is NOT allowed. A floating
// one is added to the scores. Both are optional.
struct AttentionMasks {
  Tensor scores;        // Broadcasts to [N, heads, queries, keys].
  Tensor key_padding;   // [N, keys]
  bool causal = false;  // Query i sees only keys 0 to i.
};

// The keys and values of the tokens that one attention layer has seen, so that generating the next token does not
// compute them again. It starts empty. Under a NoGradScope it grows in place, and otherwise gradients flow through it.
// A copy goes on by itself, as a beam search needs.
class KeyValueCache {
 public:
  int64_t length() const { return length_; }
  void clear() { *this = {}; }

  // Takes the new tokens' keys and values, and gives those of all tokens so far. Each is [..., tokens, depth]. Throws
  // InvalidArgument if their other axes or their dtype differ from the earlier tokens'.
  std::pair<Tensor, Tensor> append(const Tensor& keys, const Tensor& values);

 private:
  // Copies share it until one of them appends to it.
  struct Memory {
    Tensor keys;
    Tensor values;
    int64_t used = 0;
  };

  std::shared_ptr<Memory> memory_;
  int64_t length_ = 0;
};

class MultiheadAttention : public Module {
 public:
  // `dropout` applies to the attention weights, in training mode. `key_value_heads` is a divisor of `heads`, for
  // grouped-query attention, or zero for as many as those. The key and value projections then have fewer rows.
  MultiheadAttention(int64_t width, int64_t heads, float dropout = 0, Bias bias = Bias::kYes,
                     int64_t key_value_heads = 0);

  // Self-attention.
  Tensor operator()(const Tensor& x, const AttentionMasks& masks = {}) const { return (*this)(x, x, x, masks); }
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    const AttentionMasks& masks = {}) const;
  // Self-attention of the tokens that follow the cache's, which it then has too. The masks count the keys of both, and
  // a causal one lets each token see the cache.
  Tensor operator()(const Tensor& x, KeyValueCache& cache, const AttentionMasks& masks = {.causal = true}) const;

 private:
  // Of the query, key and value projections, `count` from `first` on, each as [N, heads, tokens, depth].
  std::vector<Tensor> project(const Tensor& x, int first, int count) const;
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionMasks& masks, int64_t offset) const;

  int64_t heads_;
  int64_t key_value_heads_;
  Tensor in_weight_;
  Tensor in_bias_;
  Linear& out_;
  Dropout& dropout_;
};

struct TransformerOptions {
  int64_t feedforward = 2048;
  float dropout = 0.1F;
  Tensor (*activation)(const Tensor&) = relu;
  float epsilon = 1e-5F;
  bool norm_first = false;
  int64_t key_value_heads = 0;  // As MultiheadAttention's.
};

// Self-attention and a two-layer perceptron, each with a residual and a layer norm. With a causal mask, it is the block
// of a decoder-only model too.
class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options = {});

  Tensor operator()(const Tensor& x, const AttentionMasks& masks = {}) const;
  // As MultiheadAttention's.
  Tensor operator()(const Tensor& x, KeyValueCache& cache, const AttentionMasks& masks = {.causal = true}) const;

 private:
  Tensor forward(const Tensor& x, KeyValueCache* cache, const AttentionMasks& masks) const;

  TransformerOptions options_;
  MultiheadAttention& attention_;
  Linear& expand_;
  Linear& contract_;
  LayerNorm& first_norm_;
  LayerNorm& second_norm_;
  Dropout& dropout_;
};

}  // namespace berth::nn
