// Attention as products and a softmax, on a tile of the scores at a time. The gradient computes each tile again.
#include "core/ops/nn/attention.h"
#include "kernels/backend.h"
#include "kernels/shared/reduction/softmax.h"

namespace berth {
namespace {

// Some queries of some samples, with the keys that any of them sees.
struct Tile {
  int64_t first_sample = 0;
  int64_t samples = 0;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  bool first_for_samples = false;  // Then it has all the keys.
  uint64_t number = 0;

  Tensor of_samples(const Tensor& x) const { return x.rank() > 2 ? narrow(x, 0, first_sample, samples) : x; }
  Tensor of_queries(const Tensor& x) const { return narrow(of_samples(x), -2, first_query, queries); }
  Tensor of_keys(const Tensor& x) const { return narrow(of_samples(x), -2, 0, keys); }
  Tensor of_scores(const Tensor& x) const { return narrow(of_queries(x), -1, 0, keys); }
};

struct Attention : AttentionSettings {
  static constexpr int64_t kFewestQueries = 64;

  Shape scores;
  int64_t tile_scores;

  bool has_large_tiles() const { return tile_scores > kernels::Backend::kCachedElements; }
  // A GPU's library has one axis for a batch of products, so samples and heads must step evenly there.
  bool packs_heads() const {
    return has_large_tiles() && scores.rank() == 4 && std::min(scores[0], scores[1]) > 1 && scores[-2] >= 16;
  }
  Tensor arranged(const Tensor& x) const { return packs_heads() ? as_packed(x) : x; }
  Tensor allocate_heads(const Device& device, const Shape& shape, DType dtype) const {
    return packs_heads() ? allocate(device, shape, dtype) : allocate_by_token(device, shape, dtype);
  }

  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    const int64_t samples = scores.rank() > 2 ? scores[0] : 1;
    const int64_t queries = scores[-2];
    const int64_t per_query = std::max<int64_t>(scores.numel() / std::max<int64_t>(samples * queries, 1), 1);
    // Short blocks skip most of the half that a causal mask hides.
    const int64_t usual = has_large_tiles() ? std::clamp<int64_t>(tile_scores / per_query / 16 * 16, 16, 256) : 128;
    const int64_t height = !causal                                ? std::max(usual, tile_scores / per_query)
                           : queries <= 256 && !has_large_tiles() ? kFewestQueries
                                                                  : usual;
    const int64_t width = std::max<int64_t>(tile_scores / (per_query * std::clamp<int64_t>(queries, 1, height)), 1);
    const int64_t last = std::max<int64_t>(queries - 1, 0) / height * height;
    uint64_t number = 0;
    for (int64_t sample = 0; sample < samples; sample += width) {
      for (int64_t top = last; top >= 0; top -= height) {
        const int64_t keys = causal && top != last ? std::min(offset + top + height, scores[-1]) : scores[-1];
        visit(Tile{sample, std::min(width, samples - sample), top, std::min(height, queries - top), keys, top == last,
                   number++});
      }
    }
  }

  Tensor broadcast(const Tensor& mask) const { return view(mask, scores, broadcast_strides(mask, scores).value()); }

  // Before dropout, in q's dtype. `added` is an optional floating mask.
  Tensor weights(const Tile& tile, const Tensor& q, const Tensor& k, const Tensor& added) const {
    const Tensor queries = tile.of_queries(q);
    const Tensor logits = allocate(q.device(), with_last(queries.shape(), tile.keys), DType::kFloat32);
    multiply(logits, queries, transposed(tile.of_keys(k)));
    if (added.defined()) {
      compute(logits, kernels::ScaleAndAdd{scale}, logits, tile.of_scores(broadcast(added)));
    }
    Tensor result = q.dtype() == DType::kFloat32 ? logits : allocate(q.device(), logits.shape(), q.dtype());
    runtime::launch(q.device(), kernels::Softmax{{rows(logits), tile.keys, 2},
                                                 matrix(logits),
                                                 matrix(result),
                                                 false,
                                                 added.defined() ? 1 : scale,
                                                 true,
                                                 causal ? tile.queries : 0,
                                                 offset + tile.first_query + 1});
    return result;
  }

  Tensor forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added) const {
    Tensor y = allocate_heads(q.device(), with_last(q.shape(), cols(v)), q.dtype());
    for_each_tile([&](const Tile& tile) {
      const Tensor shares = weights(tile, q, k, added);
      if (dropout.drops()) dropout.apply(shares, shares, tile.number);
      multiply(tile.of_queries(y), shares, tile.of_keys(v));
    });
    return y;
  }

  // The inputs are q, k, v and the mask.
  void backward(const Tensor& dy, Gradients& inputs, const Tensor& q, const Tensor& k, const Tensor& v,
                const Tensor& added) const {
    const Device& device = dy.device();
    // Several tiles add to a key's gradient, which 16 bits would round each time.
    bool is_cut = false;
    for_each_tile([&](const Tile& tile) { is_cut |= !tile.first_for_samples; });
    const DType summed = is_cut ? DType::kFloat32 : dy.dtype();
    const auto memory = [&](size_t input, const Tensor& like, DType dtype) {
      return inputs.needed(input) ? allocate_heads(device, like.shape(), dtype) : Tensor();
    };
    const Tensor gradients[] = {memory(0, q, dy.dtype()), memory(1, k, summed), memory(2, v, summed)};
    const Tensor& dq = gradients[0];
    const Tensor& dk = gradients[1];
    const Tensor& dv = gradients[2];
    const Tensor dscores = inputs.needed(3) ? allocate(device, scores, DType::kFloat32) : Tensor();
    if (dscores.defined()) clear(dscores);

    for_each_tile([&](const Tile& tile) {
      const Tensor shares = weights(tile, q, k, added);
      const Tensor dresult = tile.of_queries(dy);
      if (dv.defined()) {
        const Tensor kept = dropout.drops() ? allocate_like(shares) : shares;
        if (dropout.drops()) dropout.apply(kept, shares, tile.number);
        multiply({tile.of_keys(dv), !tile.first_for_samples}, transposed(kept), dresult);
      }
      const Tensor dshares = allocate(device, shares.shape(), DType::kFloat32);
      multiply(dshares, dresult, transposed(tile.of_keys(v)));
      if (dropout.drops()) dropout.apply(dshares, dshares, tile.number);
      const Tensor dlogits = dy.dtype() == DType::kFloat32 ? dshares : allocate_like(shares);
      runtime::launch(
          device, kernels::SoftmaxGradient{
                      {rows(shares), tile.keys, 2}, matrix(shares), matrix(dshares), matrix(dlogits), false, scale});
      if (dq.defined()) multiply(tile.of_queries(dq), dlogits, tile.of_keys(k));
      if (dk.defined()) multiply({tile.of_keys(dk), !tile.first_for_samples}, transposed(dlogits), tile.of_queries(q));
      if (dscores.defined()) copy(tile.of_scores(dscores), dlogits);
    });

    for (size_t input = 0; input < 3; ++input) {
      const Tensor& gradient = gradients[input];
      if (!gradient.defined()) continue;
      gradient.dtype() == dy.dtype() ? inputs.give(input, gradient) : copy(inputs.target(input), gradient);
    }
    if (dscores.defined()) sum_to(inputs.packed_target(3), dscores, 1 / scale);
  }
};

}  // namespace

Tensor attention_in_blocks(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added,
                           const AttentionSettings& settings) {
  const Attention plan{settings, with_last(q.shape(), k.shape()[-2]), runtime::block_elements(op.device())};
  Tensor y = plan.forward(plan.arranged(q), plan.arranged(k), plan.arranged(v), added);
  if (!Op::records({q, k, v, added})) return y;
  op.record(y, {q, k, v, added},
            [plan, saved = std::array{Saved(q), Saved(k), Saved(v)}, mask = save_optional(added)](const Tensor& dy,
                                                                                                  Gradients& inputs) {
              const auto input = [&](size_t index) { return plan.arranged(saved[index].get()); };
              plan.backward(plan.arranged(dy), inputs, input(0), input(1), input(2), restore(mask));
            });
  return y;
}

}  // namespace berth
