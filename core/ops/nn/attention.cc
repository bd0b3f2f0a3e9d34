#include "core/ops/nn/attention.h"

#include <cmath>

#include "berth/core/ops/layout.h"
#include "berth/core/ops/softmax.h"
#include "core/op_trace.h"
#include "core/tensor/deferred_write.h"

namespace berth {
namespace {

// Whether k's leading axes are q's, but that its heads may be a divisor of q's.
bool leading_axes_fit(const Shape& q, Shape k) {
  if (q.rank() >= 4 && k[-3] > 0 && q[-3] > 0 && q[-3] % k[-3] == 0) k[-3] = q[-3];
  return std::equal(q.begin(), q.end() - 2, k.begin());
}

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

// Each head of `x`, once for every head of the queries that shares it.
Tensor repeat_heads(const Tensor& x, int64_t heads) {
  Shape shape = x.shape();
  Shape grouped{Shape(std::span(shape.begin(), shape.end() - 3)).numel(), shape[-3], 1, shape[-2], shape[-1]};
  const Tensor single = x.rank() == 4 ? unsqueeze(x, 2) : reshape(x, grouped);
  grouped[2] = heads / shape[-3];
  shape[-3] = heads;
  return reshape(broadcast_to(single, grouped), shape);
}

Tensor grouped_in_blocks(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added,
                         const AttentionSettings& settings) {
  const int64_t heads = q.shape()[-3];
  if (settings.causal || added.defined()) {
    return attention_in_blocks(op, q, repeat_heads(k, heads), repeat_heads(v, heads), added, settings);
  }
  // The heads of a group are then only more queries. So generating a token does not copy the cache.
  Shape joined = q.shape();
  joined[-3] = k.shape()[-3];
  joined[-2] *= heads / joined[-3];
  return reshape(attention_in_blocks(op, reshape(q, joined), k, v, {}, settings), with_last(q.shape(), cols(v)));
}

}  // namespace

Tensor allocate_by_token(const Device& device, const Shape& shape, DType dtype) {
  if (shape.rank() != 4) return allocate(device, shape, dtype);
  return permuted(allocate(device, {shape[0], shape[2], shape[1], shape[3]}, dtype), {0, 2, 1, 3});
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  if (options.dropout == 0) {
    BERTH_TRACE_OP("attention", attention(q, k, v, options), q, k, v, options.mask, options.causal,
                   options.scale.value_or(0), options.offset);
  }
  const Op op({"attention", "Attention"}, q);
  const Tensor queries = in_product_dtype(op.floating_input(q, "q"));
  const Tensor keys = in_product_dtype(op.floating_input(k, "k"));
  const Tensor values = in_product_dtype(op.floating_input(v, "v"));
  op.require(q.rank() >= 2 && k.rank() == q.rank() && v.rank() == q.rank() && leading_axes_fit(q.shape(), k.shape()) &&
                 cols(q) == cols(k) && with_last(v.shape(), cols(k)) == k.shape(),
             "got shapes {}, {} and {}, expected [..., queries, depth], [..., keys, depth] and [..., keys, values]{}",
             q.shape(), k.shape(), v.shape(), q.rank() >= 4 ? ", where k's and v's heads divide q's" : "");
  op.require(keys.dtype() == queries.dtype() && values.dtype() == queries.dtype(),
             "got {}, {} and {}, expected one dtype", q, k, v);
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(std::max<int64_t>(cols(q), 1))));
  op.require(std::isnormal(scale), "the scale is {}, expected a finite one that is not zero", scale);
  op.require(options.offset == 0 || (options.causal && options.offset > 0),
             "the offset is {}, expected 0, or more with a causal mask", options.offset);
  const Shape scores = with_last(q.shape(), k.shape()[-2]);
  op.require(scores[-1] <= kernels::kMaxCounted, "got {} keys, expected at most 2^24", scores[-1]);
  const Tensor added = additive_mask(op, options.mask, scores);

  // The mask hides nothing if the first query sees every key.
  const bool causal = options.causal && options.offset < scores[-1] - 1;
  const AttentionSettings settings{scale, causal, causal ? options.offset : 0,
                                   DropoutMask(op, options.dropout, options.random_state)};
  const ReadingScope reading;
  if (!added.defined()) {
    if (Tensor y = fused_attention(op, queries, keys, values, settings); y.defined()) return y;
  }
  const bool is_grouped = q.rank() >= 4 && q.shape()[-3] != k.shape()[-3];
  return (is_grouped ? grouped_in_blocks : attention_in_blocks)(op, queries, keys, values, added, settings);
}

}  // namespace berth
