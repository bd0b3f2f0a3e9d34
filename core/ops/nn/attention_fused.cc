#include "core/ops/nn/attention.h"
#include "kernels/backend.h"
#include "kernels/shared/library_kernels.h"

namespace berth {
namespace {

// A tensor of up to four axes, seen as [samples, heads, tokens, depth]. An axis of size one gets a packed tensor's
// step.
kernels::Heads heads_of(const Tensor& x) {
  const auto step = [&x](int axis, bool is_present, int64_t packed) {
    return is_present && x.shape()[axis] != 1 ? x.strides()[axis] : packed;
  };
  const int64_t token_step = step(-2, true, cols(x));
  const int64_t head_size = x.shape()[-2] * token_step;
  return {buffer(x), step(0, x.rank() > 2, head_size * (x.rank() == 4 ? x.shape()[1] : 1)),
          step(1, x.rank() == 4, head_size), token_step};
}

Tensor with_adjacent_depth(const Tensor& x) { return cols(x) == 1 || x.strides()[-1] == 1 ? x : clone(x); }

kernels::AttentionShape shape_of(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSettings& settings) {
  return {q.rank() > 2 ? q.shape()[0] : 1,
          q.rank() == 4 ? q.shape()[1] : 1,
          q.rank() == 4 ? k.shape()[1] : 1,
          q.shape()[-2],
          k.shape()[-2],
          cols(q),
          cols(v),
          settings.causal,
          settings.offset};
}

// The steps of allocate_by_token()'s result, for a question to the back end.
kernels::Heads by_token(const kernels::Heads& like, int64_t heads, int64_t tokens, int64_t depth) {
  return {{nullptr, like.buffer.dtype}, tokens * heads * depth, depth, heads * depth};
}

// The forward pass and the gradient are cut into equal parts, of which the back end takes one in a launch.
struct FusedAttention {
  AttentionSettings settings;
  kernels::AttentionShape whole;
  kernels::AttentionShape part;

  // The results have no addresses yet.
  kernels::AttentionBackward operands(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& log_sums) const {
    const kernels::Heads queries = heads_of(q);
    const kernels::Heads y = by_token(queries, whole.heads, whole.queries, whole.value_depth);
    return {{part, queries, heads_of(k), heads_of(v), y, data(log_sums), settings.scale, settings.dropout.probability(),
             settings.dropout.key()},
            y,
            by_token(queries, whole.heads, whole.queries, whole.depth),
            by_token(queries, whole.key_heads, whole.keys, whole.depth),
            by_token(queries, whole.key_heads, whole.keys, whole.value_depth)};
  }

  // Takes the next smaller part, with fewer samples or else fewer heads. False if there is none.
  bool shrink() {
    const bool has_samples = part.samples > 1;
    int64_t& count = has_samples ? part.samples : part.key_heads;
    if (count == 1) return false;
    for (--count; (has_samples ? whole.samples : whole.key_heads) % count != 0;) --count;
    part.heads = part.key_heads * whole.group();
    return true;
  }

  void launch(const Device& device, const kernels::AttentionBackward& all, bool is_backward) const {
    uint32_t number = 0;
    for (int64_t sample = 0; sample < whole.samples; sample += part.samples) {
      for (int64_t key_head = 0; key_head < whole.key_heads; key_head += part.key_heads) {
        kernels::AttentionBackward kernel = all;
        kernels::AttentionForward& in = kernel.forward;
        const auto move = [sample](kernels::Heads& x, int64_t head) {
          if (x.buffer.data != nullptr) x.buffer = x.matrix(sample, head).buffer;
        };
        for (kernels::Heads* x : {&in.q, &in.y, &kernel.dy, &kernel.dq}) move(*x, key_head * whole.group());
        for (kernels::Heads* x : {&in.k, &in.v, &kernel.dk, &kernel.dv}) move(*x, key_head);
        if (in.log_sums != nullptr) in.log_sums += number * log_sums_per_part();
        in.stream = number++;
        is_backward ? runtime::launch(device, kernel) : runtime::launch(device, in);
      }
    }
  }

  int64_t parts() const { return whole.samples / part.samples * (whole.key_heads / part.key_heads); }
  // Each part's are aligned to 16 bytes.
  int64_t log_sums_per_part() const { return (part.samples * part.heads * part.queries + 3) / 4 * 4; }
};

Tensor as_by_token(const Tensor& x) {
  const bool fits = x.rank() == 4 ? permuted(x, {0, 2, 1, 3}).is_contiguous() : x.is_contiguous();
  if (fits && reinterpret_cast<uintptr_t>(buffer(x).data) % 16 == 0) return x;
  Tensor copied = allocate_by_token(x.device(), x.shape(), x.dtype());
  copy(copied, x);
  return copied;
}

}  // namespace

Tensor fused_attention(const Op& op, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionSettings& settings) {
  const bool is_empty = q.numel() == 0 || k.numel() == 0 || v.numel() == 0;
  if (is_empty || q.rank() > 4 || settings.scale < 0 || settings.dropout.probability() == 1) return {};
  const Device& device = op.device();
  const bool trains = Op::records({q, k, v});
  const Tensor queries = with_adjacent_depth(q);
  const Tensor keys = with_adjacent_depth(k);
  const Tensor values = with_adjacent_depth(v);
  const kernels::AttentionShape shape = shape_of(q, k, v, settings);
  FusedAttention plan{settings, shape, shape};

  Tensor log_sums;
  kernels::AttentionBackward all;
  for (kernels::Support support; !support.takes;) {
    if (trains) log_sums = allocate(device, {plan.parts(), plan.log_sums_per_part()}, DType::kFloat32);
    all = plan.operands(queries, keys, values, log_sums);
    support = trains ? runtime::support(device, all) : runtime::support(device, all.forward);
    if (!support.takes && !(support.is_too_large && plan.shrink())) return {};
  }
  Tensor y = allocate_by_token(device, with_last(q.shape(), cols(v)), q.dtype());
  all.forward.y.buffer = buffer(y);
  plan.launch(device, all, false);
  if (!trains) return y;

  op.record(y, {q, k, v},
            [plan, log_sums, saved = std::array{Saved(queries), Saved(keys), Saved(values), Saved(y)}](
                const Tensor& gradient, Gradients& inputs) {
              const std::array x{saved[0].get(), saved[1].get(), saved[2].get(), saved[3].get()};
              const Tensor dy = as_by_token(gradient);
              const auto like = [&](size_t input) {
                return allocate_by_token(dy.device(), x[input].shape(), dy.dtype());
              };
              const std::array dx{like(0), like(1), like(2)};
              kernels::AttentionBackward kernel = plan.operands(x[0], x[1], x[2], log_sums);
              kernel.forward.y.buffer = buffer(x[3]);
              kernel.dy.buffer = buffer(dy);
              kernel.dq.buffer = buffer(dx[0]);
              kernel.dk.buffer = buffer(dx[1]);
              kernel.dv.buffer = buffer(dx[2]);
              plan.launch(dy.device(), kernel, true);
              for (size_t input = 0; input < dx.size(); ++input) inputs.give(input, dx[input]);
            });
  return y;
}

}  // namespace berth
