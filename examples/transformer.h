// A small decoder-only transformer over bytes.
#pragma once

#include <berth/berth.h>

namespace example {

class Transformer : public berth::Module {
 public:
  static constexpr int64_t kVocabulary = 256;

  Transformer(int64_t context, int64_t width, int64_t heads, size_t depth, float dropout)
      : tokens_(add<berth::nn::Embedding>("tokens", kVocabulary, width)),
        positions_(add<berth::nn::Embedding>("positions", context, width)),
        blocks_(add<berth::nn::List<Block>>(
            "blocks", depth, width, heads,
            berth::nn::TransformerOptions{
                .feedforward = 4 * width, .dropout = dropout, .activation = berth::gelu, .norm_first = true})),
        norm_(add<berth::nn::LayerNorm>("norm", width)),
        head_(add<berth::nn::Linear>("head", width, kVocabulary)) {}

  // Bytes [N, length] to the logits of the byte after each, [N, length, kVocabulary].
  berth::Tensor operator()(const berth::Tensor& bytes) const {
    berth::Tensor x = tokens_(bytes) + berth::slice(positions_.weight(), 0, 0, bytes.size(1));
    for (const Block& block : blocks_) x = block(x, {.causal = true});
    return head_(norm_(x));
  }

  using Cache = std::vector<berth::nn::KeyValueCache>;  // One for each block. It starts empty.

  // The same for the bytes that follow those which the cache has seen.
  berth::Tensor operator()(const berth::Tensor& bytes, Cache& cache) const {
    cache.resize(blocks_.size());
    const int64_t seen = cache[0].length();
    berth::Tensor x = tokens_(bytes) + berth::slice(positions_.weight(), 0, seen, seen + bytes.size(1));
    for (size_t i = 0; i < cache.size(); ++i) x = blocks_[i](x, cache[i]);
    return head_(norm_(x));
  }

 private:
  using Block = berth::nn::TransformerEncoderLayer;

  berth::nn::Embedding& tokens_;
  berth::nn::Embedding& positions_;
  berth::nn::List<Block>& blocks_;
  berth::nn::LayerNorm& norm_;
  berth::nn::Linear& head_;
};

}  // namespace example
