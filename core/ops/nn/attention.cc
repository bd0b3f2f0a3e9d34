#include <cmath>

#include "berth/core/ops/softmax.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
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

// [N, heads, tokens, depth] is stored token by token, so that joining the heads afterwards copies nothing.
Tensor allocate_by_token(const Device& device, const Shape& shape, DType dtype) {
  if (shape.rank() != 4) return allocate(device, shape, dtype);
  return permuted(allocate(device, {shape[0], shape[2], shape[1], shape[3]}, dtype), {0, 2, 1, 3});
}

Shape with_last(Shape shape, int64_t size) {
  shape[-1] = size;
  return shape;
}

struct Attention {
  static constexpr int64_t kFewestQueries = 64;
  static constexpr int64_t kTileQueries = 128;
  static constexpr int64_t kTileScores = 1 << 21;

  Shape scores;
  float scale;
  bool causal;
  DropoutMask dropout;

  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    const int64_t samples = scores.rank() > 2 ? scores[0] : 1;
    const int64_t queries = scores[-2];
    const int64_t per_query = std::max<int64_t>(scores.numel() / std::max<int64_t>(samples * queries, 1), 1);
    // Short blocks skip most of the half that a causal mask hides.
    const int64_t height =
        causal ? (queries <= 256 ? kFewestQueries : kTileQueries) : std::max(kTileQueries, kTileScores / per_query);
    const int64_t width = std::max<int64_t>(kTileScores / (per_query * std::clamp<int64_t>(queries, 1, height)), 1);
    const int64_t last = std::max<int64_t>(queries - 1, 0) / height * height;
    uint64_t number = 0;
    for (int64_t sample = 0; sample < samples; sample += width) {
      for (int64_t top = last; top >= 0; top -= height) {
        const int64_t keys = causal && top != last ? std::min(top + height, scores[-1]) : scores[-1];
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
                                                 tile.first_query + 1});
    return result;
  }

  Tensor forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added) const {
    Tensor y = allocate_by_token(q.device(), with_last(q.shape(), cols(v)), q.dtype());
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
    const DType summed = scores[-2] > kFewestQueries ? DType::kFloat32 : dy.dtype();
    const auto memory = [&](size_t input, const Tensor& like, DType dtype) {
      return inputs.needed(input) ? allocate_by_token(device, like.shape(), dtype) : Tensor();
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

Tensor additive_mask(const Op& op, const Tensor& given, const Shape& scores) {
  if (!given.defined()) return given;
  Tensor mask = op.input(given, "the mask");
  op.require((is_mask(mask.dtype()) || is_floating(mask.dtype())) && broadcast_strides(mask, scores),
             "the mask is {}, expected uint8, bool or a floating dtype, and a shape that broadcasts to {}", mask,
             scores);
  if (is_floating(mask.dtype())) return mask;
  Tensor added = op.output(mask.shape(), DType::kFloat32);
  compute(added, kernels::Select(), mask, scalar(op.device(), 0), scalar(op.device(), -INFINITY));
  return added;
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  if (options.dropout == 0)
    BERTH_TRACE_OP("attention", attention(q, k, v, options), q, k, v, options.mask, options.causal,
                   options.scale.value_or(0));
  const Op op({"attention", "Attention"}, q);
  const Tensor queries = in_product_dtype(op.floating_input(q, "q"));
  const Tensor keys = in_product_dtype(op.floating_input(k, "k"));
  const Tensor values = in_product_dtype(op.floating_input(v, "v"));
  op.require(q.rank() >= 2 && k.rank() == q.rank() && v.rank() == q.rank() &&
                 std::equal(q.shape().begin(), q.shape().end() - 2, k.shape().begin()) && cols(q) == cols(k) &&
                 with_last(v.shape(), cols(k)) == k.shape(),
             "got shapes {}, {} and {}, expected [..., queries, depth], [..., keys, depth] and [..., keys, values]",
             q.shape(), k.shape(), v.shape());
  op.require(keys.dtype() == queries.dtype() && values.dtype() == queries.dtype(),
             "got {}, {} and {}, expected one dtype", q, k, v);
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(std::max<int64_t>(cols(q), 1))));
  op.require(std::isnormal(scale), "the scale is {}, expected a finite one that is not zero", scale);
  const Shape scores = with_last(q.shape(), k.shape()[-2]);
  op.require(scores[-1] <= kernels::kMaxCounted, "got {} keys, expected at most 2^24", scores[-1]);
  const Tensor added = additive_mask(op, options.mask, scores);

  const Attention plan{scores, scale, options.causal, DropoutMask(op, options.dropout, options.random_state)};
  Tensor y = plan.forward(queries, keys, values, added);
  if (!Op::records({queries, keys, values, added})) return y;
  op.record(y, {queries, keys, values, added},
            [plan, q = Saved(queries), k = Saved(keys), v = Saved(values), mask = save_optional(added)](
                const Tensor& dy, Gradients& inputs) {
              plan.backward(dy, inputs, q.get(), k.get(), v.get(), restore(mask));
            });
  return y;
}

}  // namespace berth
