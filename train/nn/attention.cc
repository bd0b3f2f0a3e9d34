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
Tensor initial_projections(int64_t width, int64_t heads, int64_t key_value_heads) {
  if (width < 1 || heads < 1 || width % heads != 0) {
    throw InvalidArgument(
        fmt::format("MultiheadAttention: got {} heads, expected a divisor of the width {}", heads, width));
  }
  if (key_value_heads < 1 || heads % key_value_heads != 0) {
    throw InvalidArgument(fmt::format(
        "MultiheadAttention: got {} key and value heads, expected a divisor of the {} heads", key_value_heads, heads));
  }
  const int64_t rows = width + 2 * key_value_heads * (width / heads);
  const float bound = std::sqrt(6.0F / static_cast<float>(rows + width));
  return uniform({rows, width}, -bound, bound, weight_random());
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

void require_like(const Tensor& added, const Tensor& held, int64_t tokens) {
  Shape shape = held.shape();
  if (shape.rank() >= 2) shape[-2] = tokens;
  if (shape.rank() >= 2 && added.shape() == shape && added.dtype() == held.dtype()) return;
  throw InvalidArgument(fmt::format("KeyValueCache: got {} {}, expected {} {}, as [..., tokens, depth]",
                                    to_string(added.dtype()), to_string(added.shape()), to_string(held.dtype()),
                                    to_string(shape)));
}

}  // namespace

std::pair<Tensor, Tensor> KeyValueCache::append(const Tensor& keys, const Tensor& values) {
  const int64_t added = keys.rank() >= 2 ? keys.size(-2) : 0;
  const int64_t total = length_ + added;
  require_like(keys, memory_ ? memory_->keys : keys, added);
  require_like(values, memory_ ? memory_->values : values, added);
  const auto first = [](const Tensor& x, int64_t count) { return slice(x, -2, 0, count); };
  const bool is_followed = keys.requires_grad() || values.requires_grad() ||
                           (memory_ && (memory_->keys.requires_grad() || memory_->values.requires_grad()));
  if (memory_ && !is_followed && memory_->used == length_ && total <= memory_->keys.size(-2)) {
    slice(memory_->keys, -2, length_, total).copy_from(keys);
    slice(memory_->values, -2, length_, total).copy_from(values);
    memory_->used = total;
  } else {
    // Doubling keeps the copying in proportion to the tokens.
    const auto grown = [&](const Tensor Memory::*held, const Tensor& more) {
      const Tensor all = memory_ ? concat({first(*memory_.*held, length_), more}, -2) : more;
      return pad(all, -2, 0, is_followed ? 0 : total);
    };
    memory_ = std::make_shared<Memory>(Memory{grown(&Memory::keys, keys), grown(&Memory::values, values), total});
  }
  length_ = total;
  return {first(memory_->keys, total), first(memory_->values, total)};
}

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, float dropout, Bias bias, int64_t key_value_heads)
    : heads_(heads),
      key_value_heads_(key_value_heads == 0 ? heads : key_value_heads),
      in_weight_(
          add_parameter("in_proj_weight", Role::kWeight, initial_projections(width, heads, key_value_heads_)).value),
      out_(add<Linear>("out_proj", width, width, bias)),
      dropout_(add<Dropout>("dropout", dropout)) {
  if (bias == Bias::kNo) return;
  in_bias_ = add_parameter("in_proj_bias", Role::kBias, zeros({in_weight_.size(0)})).value;
  out_.bias().fill(0);
}

std::vector<Tensor> MultiheadAttention::project(const Tensor& x, int first, int count) const {
  const int64_t width = in_weight_.size(1);
  if (x.rank() != 3 || x.size(2) != width) {
    throw InvalidArgument(
        fmt::format("MultiheadAttention: got shape {}, expected [N, tokens, {}]", to_string(x.shape()), width));
  }
  const int64_t depth = width / heads_;
  // Where each projection starts and the last ends, in heads.
  const int64_t starts[] = {0, heads_, heads_ + key_value_heads_, heads_ + 2 * key_value_heads_};
  const auto part = [&](const Tensor& all) {
    return count == 3 || !all.defined() ? all : slice(all, 0, starts[first] * depth, starts[first + count] * depth);
  };
  const Tensor projected = reshape(linear(x, part(in_weight_), part(in_bias_)),
                                   {x.size(0), x.size(1), starts[first + count] - starts[first], depth});
  std::vector<Tensor> parts;
  for (int i = first; i < first + count; ++i) {
    const Tensor own =
        count == 1 ? projected : slice(projected, 2, starts[i] - starts[first], starts[i + 1] - starts[first]);
    parts.push_back(transpose(own, 1, 2));
  }
  return parts;
}

Tensor MultiheadAttention::attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionMasks& masks,
                                  int64_t offset) const {
  const Tensor mixed = attention(q, k, v,
                                 {.mask = joined(masks, {k.size(0), k.size(2)}),
                                  .causal = masks.causal,
                                  .dropout = dropout_.probability(),
                                  .random_state = dropout_.random_state(),
                                  .offset = masks.causal ? offset : 0});
  return out_(reshape(transpose(mixed, 1, 2), {q.size(0), q.size(2), in_weight_.size(1)}));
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
  return attend(heads[0], heads[1], heads[2], masks, 0);
}

Tensor MultiheadAttention::operator()(const Tensor& x, KeyValueCache& cache, const AttentionMasks& masks) const {
  const auto label = enter();
  const std::vector<Tensor> heads = project(x, 0, 3);
  // A call that is refused leaves the cache as it was.
  KeyValueCache longer = cache;
  const auto [keys, values] = longer.append(heads[1], heads[2]);
  Tensor y = attend(heads[0], keys, values, masks, cache.length());
  cache = longer;
  return y;
}

TransformerEncoderLayer::TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options)
    : options_(options),
      attention_(
          add<MultiheadAttention>("self_attn", width, heads, options.dropout, Bias::kYes, options.key_value_heads)),
      expand_(add<Linear>("linear1", width, options.feedforward)),
      contract_(add<Linear>("linear2", options.feedforward, width)),
      first_norm_(add<LayerNorm>("norm1", width, options.epsilon)),
      second_norm_(add<LayerNorm>("norm2", width, options.epsilon)),
      dropout_(add<Dropout>("dropout", options.dropout)) {}

Tensor TransformerEncoderLayer::operator()(const Tensor& x, const AttentionMasks& masks) const {
  return forward(x, nullptr, masks);
}

Tensor TransformerEncoderLayer::operator()(const Tensor& x, KeyValueCache& cache, const AttentionMasks& masks) const {
  return forward(x, &cache, masks);
}

Tensor TransformerEncoderLayer::forward(const Tensor& x, KeyValueCache* cache, const AttentionMasks& masks) const {
  const auto label = enter();
  const auto residual = [&](const Tensor& input, const LayerNorm& norm, const auto& branch) {
    return options_.norm_first ? input + dropout_(branch(norm(input))) : norm(input + dropout_(branch(input)));
  };
  const Tensor mixed = residual(x, first_norm_, [&](const Tensor& input) {
    return cache != nullptr ? attention_(input, *cache, masks) : attention_(input, masks);
  });
  return residual(mixed, second_norm_,
                  [&](const Tensor& input) { return contract_(dropout_(options_.activation(expand_(input)))); });
}

}  // namespace berth::nn
