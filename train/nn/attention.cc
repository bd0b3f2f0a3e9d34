#include "berth/train/attention.h"

#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "berth/core/ops/softmax.h"

namespace berth::nn {
namespace {

// Glorot's, for the three projections together.
Tensor initial_projections(int64_t width, int64_t heads) {
  if (width < 1 || heads < 1 || width % heads != 0) {
    throw InvalidArgument(
        fmt::format("MultiheadAttention: got {} heads, expected a divisor of the width {}", heads, width));
  }
  const float bound = std::sqrt(1.5F / static_cast<float>(width));
  return uniform({3 * width, width}, -bound, bound, weight_random());
}

Tensor additive(const Tensor& mask) {
  return is_mask(mask.dtype()) ? where(mask, -INFINITY, 0.0F) : cast(mask, DType::kFloat32);
}

Tensor joined(const AttentionMasks& masks, const Shape& keys) {
  Tensor scores = masks.scores.defined() ? additive(masks.scores) : Tensor();
  if (!masks.key_padding.defined()) return scores;
  if (masks.key_padding.shape() != keys) {
    throw InvalidArgument(fmt::format("MultiheadAttention: the key padding mask has shape {}, expected {}",
                                      to_string(masks.key_padding.shape()), to_string(keys)));
  }
  const Tensor padding = reshape(additive(masks.key_padding), {keys[0], 1, 1, keys[1]});
  return scores.defined() ? scores + padding : padding;
}

}  // namespace

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, float dropout, Bias bias)
    : heads_(heads),
      in_weight_(add_parameter("in_proj_weight", Role::kWeight, initial_projections(width, heads)).value),
      out_(add<Linear>("out_proj", width, width, bias)),
      dropout_(add<Dropout>("dropout", dropout)) {
  if (bias == Bias::kNo) return;
  in_bias_ = add_parameter("in_proj_bias", Role::kBias, zeros({3 * width})).value;
  out_.bias().fill(0);
}

std::vector<Tensor> MultiheadAttention::project(const Tensor& x, int first, int count) const {
  const int64_t width = in_weight_.size(1);
  if (x.rank() != 3 || x.size(2) != width) {
    throw InvalidArgument(
        fmt::format("MultiheadAttention: got shape {}, expected [N, tokens, {}]", to_string(x.shape()), width));
  }
  const auto part = [&](const Tensor& all) {
    return count == 3 || !all.defined() ? all : slice(all, 0, first * width, (first + count) * width);
  };
  const Tensor projected = linear(x, part(in_weight_), part(in_bias_));
  std::vector<Tensor> parts =
      split(reshape(projected, {x.size(0), x.size(1), count * heads_, width / heads_}), 2, heads_);
  for (Tensor& each : parts) each = transpose(each, 1, 2);
  return parts;
}

Tensor MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                      const AttentionMasks& masks) const {
  const auto label = enter();
  // Neighbours that are one tensor share a product.
  const Tensor* const inputs[] = {&query, &key, &value};
  std::vector<Tensor> heads;
  for (int first = 0, end = 1; first < 3; first = end++) {
    while (end < 3 && &inputs[end]->impl() == &inputs[first]->impl()) ++end;
    for (Tensor& each : project(*inputs[first], first, end - first)) heads.push_back(std::move(each));
  }
  const Tensor mixed = attention(heads[0], heads[1], heads[2],
                                 {.mask = joined(masks, {key.size(0), key.size(1)}),
                                  .causal = masks.causal,
                                  .dropout = dropout_.probability(),
                                  .random_state = dropout_.random_state()});
  return out_(reshape(transpose(mixed, 1, 2), query.shape()));
}

TransformerEncoderLayer::TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options)
    : options_(options),
      attention_(add<MultiheadAttention>("self_attn", width, heads, options.dropout)),
      expand_(add<Linear>("linear1", width, options.feedforward)),
      contract_(add<Linear>("linear2", options.feedforward, width)),
      first_norm_(add<LayerNorm>("norm1", width, options.epsilon)),
      second_norm_(add<LayerNorm>("norm2", width, options.epsilon)),
      dropout_(add<Dropout>("dropout", options.dropout)) {}

Tensor TransformerEncoderLayer::operator()(const Tensor& x, const AttentionMasks& masks) const {
  const auto label = enter();
  const auto residual = [&](const Tensor& input, const LayerNorm& norm, const auto& branch) {
    return options_.norm_first ? input + dropout_(branch(norm(input))) : norm(input + dropout_(branch(input)));
  };
  const Tensor mixed = residual(x, first_norm_, [&](const Tensor& input) { return attention_(input, masks); });
  return residual(mixed, second_norm_,
                  [&](const Tensor& input) { return contract_(dropout_(options_.activation(expand_(input)))); });
}

}  // namespace berth::nn
