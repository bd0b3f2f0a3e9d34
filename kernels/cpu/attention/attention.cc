#include "kernels/cpu/attention/attention.h"

#include <algorithm>

#include "kernels/cpu/attention/blocks.h"
#include "kernels/shared/elementwise/dropout.h"
#include "kernels/shared/reduction/softmax.h"

namespace berth::kernels::cpu {
namespace {

// The forward pass takes this many keys between two corrections of a query's sums.
constexpr int64_t kStripKeys = 512;
// Rows that are a power of two apart would evict each other.
constexpr int64_t kStripPitch = kStripKeys + 16;
constexpr int64_t kBlockPitch = kBlockTokens + 16;

// Calls step(lane, col) over `count` columns, which are whole packets.
template <class Step>
BERTH_KERNEL void for_packets(int64_t count, const Step& step) {
  int64_t col = 0;
  for (; col + Packets<4>::kWidth <= count; col += Packets<4>::kWidth) step(Packets<4>(), col);
  for (; col < count; col += Packet::kWidth) step(Packet(), col);
}

// What dropout multiplies one query's weights by. It draws as dropout() would for the whole tensor of weights.
struct RowDropout {
  RowDropout(const AttentionForward& in, int64_t row, int64_t first_key)
      : kernel{.probability = in.dropout, .key = in.key, .stream = in.stream},
        secret(in.dropout > 0 ? kernel.locate(0) : 0),
        first(row * in.shape.keys + first_key) {}

  template <class L>
  BERTH_KERNEL L factors(int64_t col) const {
    return kernel.probability > 0 ? kernel.factors<L>(secret, first + col) : L(1.0F);
  }

  Dropout kernel;
  uint64_t secret;
  int64_t first;
};

// All the keys or values of a head, in packed blocks.
class PackedHead {
 public:
  PackedHead(Scratch& scratch, int64_t tokens, int64_t depth, DType dtype, bool transposed)
      : tokens_(tokens),
        depth_(depth),
        transposed_(transposed),
        block_(take_tile(scratch, kBlockTokens, padded_depth(depth), dtype)),
        data_(scratch.take<float>(round_up(tokens, kBlockTokens) * block_.pitch)) {}

  // Only the blocks that have any of the first `used` tokens.
  void pack(const Heads& from, int64_t sample, int64_t head, int64_t used) const {
    for (int64_t first = 0; first < used; first += kBlockTokens) {
      load_block(from.matrix(sample, head, first), count(first), depth_, block_);
      transposed_ ? pack_transposed(block_, count(first), depth_, at(first))
                  : pack_straight(block_, count(first), at(first));
    }
  }
  PackedBlock from(int64_t first) const {
    return transposed_ ? PackedBlock::transposed(at(first), block_, count(first), depth_)
                       : PackedBlock::straight(at(first), block_, count(first));
  }

 private:
  int64_t count(int64_t first) const { return std::min(kBlockTokens, tokens_ - first); }
  float* at(int64_t first) const { return data_ + first * block_.pitch; }

  int64_t tokens_;
  int64_t depth_;
  bool transposed_;
  Tile block_;
  float* data_;
};

// One thread's part of the forward pass.
class Forward {
 public:
  Forward(const AttentionForward& kernel, Scratch& scratch)
      : in_(kernel),
        shape_(kernel.shape),
        dtype_(word_dtype(kernel.q.buffer.dtype)),
        keys_(scratch, shape_.keys, shape_.depth, dtype_, true),
        values_(scratch, shape_.keys, shape_.value_depth, dtype_, false),
        queries_(take_tile(scratch, kBlockTokens, padded_depth(shape_.depth), dtype_)),
        scores_(take_tile(scratch, kBlockTokens, kStripPitch)),
        weights_(dtype_ == DType::kFloat32 ? scores_ : take_tile(scratch, kBlockTokens, kStripPitch, dtype_)),
        sums_(take_tile(scratch, kBlockTokens, padded_depth(shape_.value_depth))) {}

  // Takes every `parts`-th block of a head's queries. Heads are numbered through the whole batch.
  void run(int64_t number, int64_t part, int64_t parts) {
    const int64_t sample = number / shape_.heads;
    const int64_t head = number % shape_.heads;
    const int64_t used = shape_.visible_keys(shape_.queries - 1);
    keys_.pack(in_.k, sample, head / shape_.group(), used);
    values_.pack(in_.v, sample, head / shape_.group(), used);
    for (int64_t top = part * kBlockTokens; top < shape_.queries; top += parts * kBlockTokens) {
      const int64_t rows = std::min(kBlockTokens, shape_.queries - top);
      load_block(in_.q.matrix(sample, head, top), rows, shape_.depth, queries_);
      attend(number * shape_.queries + top, top, rows);
      float inverses[kBlockTokens];
      for (int64_t i = 0; i < rows; ++i) {
        inverses[i] = totals_[i] == 0 ? 0 : 1 / totals_[i];
        if (in_.log_sums == nullptr) continue;
        in_.log_sums[number * shape_.queries + top + i] =
            totals_[i] == 0 ? INFINITY : largest_[i] + std::log(totals_[i]);
      }
      store_block(sums_, rows, shape_.value_depth, in_.y.matrix(sample, head, top), inverses);
    }
  }

 private:
  void attend(int64_t first_row, int64_t top, int64_t rows) {
    std::fill_n(largest_, rows, -INFINITY);
    std::fill_n(totals_, rows, 0.0F);
    const int64_t end = std::min(round_up(shape_.visible_keys(top + rows - 1), kBlockTokens), shape_.keys);
    for (int64_t strip = 0; strip < end; strip += kStripKeys) {
      const int64_t width = std::min(kStripKeys, end - strip);
      for (int64_t col = 0; col < width; col += kBlockTokens) {
        multiply_block(queries_, rows, keys_.from(strip + col), scores_.from(0, col), false);
      }
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t visible = std::clamp<int64_t>(shape_.visible_keys(top + i) - strip, 0, width);
        weigh(i, visible, whole_packets(width), RowDropout(in_, first_row + i, strip), strip > 0);
      }
      for (int64_t col = 0; col < width; col += kBlockTokens) {
        multiply_block(weights_.from(0, col), rows, values_.from(strip + col), sums_, strip + col > 0);
      }
    }
  }

  // Turns a row of scores into weights that are relative to the largest score so far.
  void weigh(int64_t row, int64_t visible, int64_t width, const RowDropout& dropout, bool has_sums) {
    float* const scores = scores_.floats(row);
    std::fill(scores + visible, scores + width, -INFINITY);
    Packet most(-INFINITY);
    for (int64_t col = 0; col < width; col += Packet::kWidth) most = max(most, load<Packet>(scores, col));
    const float largest = std::max(largest_[row], max_lane(most) * in_.scale);
    const float shift = largest == -INFINITY ? 0 : largest;
    const float scale = in_.scale;
    Packet total(0.0F);
    specialize(dtype_, [&](DType dtype) BERTH_INLINE {
      const Buffer weights{weights_.from(row, 0).data, dtype};
      for_packets(width, [&]<class L>(L /*lane*/, int64_t col) BERTH_INLINE {
        const L power = exp_or_zero(load<L>(scores, col) * L(scale) - L(shift));
        for (const Register& part : power.part) total.part[0] += part;
        store(weights, col, power * dropout.factors<L>(col));
      });
    });
    if (has_sums && largest != largest_[row]) {
      const float factor = std::exp(largest_[row] - shift);
      totals_[row] *= factor;
      for (float& sum : std::span(sums_.floats(row), sums_.pitch)) sum *= factor;
    }
    totals_[row] += sum_lanes(total);
    largest_[row] = largest;
  }

  const AttentionForward& in_;
  const AttentionShape& shape_;
  DType dtype_;
  PackedHead keys_;
  PackedHead values_;
  Tile queries_;
  Tile scores_;
  Tile weights_;
  Tile sums_;
  float largest_[kBlockTokens] = {};
  float totals_[kBlockTokens] = {};
};

// One thread's part of the backward pass.
class Backward {
 public:
  Backward(const AttentionBackward& kernel, Scratch& scratch)
      : all_(kernel),
        in_(kernel.forward),
        shape_(in_.shape),
        dtype_(word_dtype(in_.q.buffer.dtype)),
        transposed_keys_(scratch, shape_.keys, shape_.depth, dtype_, true),
        transposed_values_(scratch, shape_.keys, shape_.value_depth, dtype_, true),
        keys_(scratch, shape_.keys, shape_.depth, dtype_, false),
        queries_(take_tile(scratch, kBlockTokens, padded_depth(shape_.depth), dtype_)),
        dy_(take_tile(scratch, kBlockTokens, padded_depth(shape_.value_depth), dtype_)),
        packed_queries_(scratch.take<float>(kBlockTokens * queries_.pitch)),
        packed_dy_(scratch.take<float>(kBlockTokens * dy_.pitch)),
        scores_(take_tile(scratch, kBlockTokens, kBlockPitch)),
        dweights_(take_tile(scratch, kBlockTokens, kBlockPitch)),
        weights_(dtype_ == DType::kFloat32 ? scores_ : take_tile(scratch, kBlockTokens, kBlockPitch, dtype_)),
        dscores_(dtype_ == DType::kFloat32 ? dweights_ : take_tile(scratch, kBlockTokens, kBlockPitch, dtype_)),
        dq_(take_tile(scratch, kBlockTokens, queries_.pitch)),
        dk_(take_tile(scratch, shape_.keys, queries_.pitch)),
        dv_(take_tile(scratch, shape_.keys, dy_.pitch)) {}

  // Takes a head of the keys, numbered through the whole batch, and all the queries that share it.
  void run(int64_t number, int64_t /*part*/, int64_t /*parts*/) {
    const int64_t sample = number / shape_.key_heads;
    const int64_t key_head = number % shape_.key_heads;
    const int64_t used = shape_.visible_keys(shape_.queries - 1);
    transposed_keys_.pack(in_.k, sample, key_head, used);
    transposed_values_.pack(in_.v, sample, key_head, used);
    keys_.pack(in_.k, sample, key_head, used);
    dk_.clear_rows(0, shape_.keys);
    dv_.clear_rows(0, shape_.keys);
    for (int64_t head = key_head * shape_.group(); head < (key_head + 1) * shape_.group(); ++head) {
      for (int64_t top = 0; top < shape_.queries; top += kBlockTokens) take_queries(sample, head, top);
    }
    store_block(dk_, shape_.keys, shape_.depth, all_.dk.matrix(sample, key_head));
    store_block(dv_, shape_.keys, shape_.value_depth, all_.dv.matrix(sample, key_head));
  }

 private:
  void take_queries(int64_t sample, int64_t head, int64_t top) {
    const int64_t rows = std::min(kBlockTokens, shape_.queries - top);
    const int64_t first_row = (sample * shape_.heads + head) * shape_.queries + top;
    load_block(in_.q.matrix(sample, head, top), rows, shape_.depth, queries_);
    load_block(all_.dy.matrix(sample, head, top), rows, shape_.value_depth, dy_);
    const PackedBlock queries = pack_straight(queries_, rows, packed_queries_);
    const PackedBlock dy = pack_straight(dy_, rows, packed_dy_);
    // The sum of dy * y is also that of each weight times its gradient.
    float means[kBlockTokens];
    const Matrix y = in_.y.matrix(sample, head, top);
    for (int64_t i = 0; i < rows; ++i) {
      Packet sum(0.0F);
      for (int64_t col = 0; col < shape_.value_depth; col += Packet::kWidth) {
        sum = sum +
              load<Packet>(dy_.matrix(), i, col) * load_up_to(y.buffer, i * y.pitch + col, shape_.value_depth - col);
      }
      means[i] = sum_lanes(sum);
    }

    for (int64_t first = 0; first < shape_.visible_keys(top + rows - 1); first += kBlockTokens) {
      const int64_t cols = std::min(kBlockTokens, shape_.keys - first);
      multiply_block(queries_, rows, transposed_keys_.from(first), scores_, false);
      multiply_block(dy_, rows, transposed_values_.from(first), dweights_, false);
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t visible = std::clamp<int64_t>(shape_.visible_keys(top + i) - first, 0, cols);
        differentiate(i, visible, whole_packets(cols), in_.log_sums[first_row + i], means[i],
                      RowDropout(in_, first_row + i, first));
      }
      if (rows % 2 == 1) {
        weights_.clear_rows(rows, 1);
        dscores_.clear_rows(rows, 1);
      }
      // Pairs have tiles of their own, and so leave the float32 scores free.
      add_transposed_product(weights_, rows, cols, dy, dv_.from(first, 0), scores_.floats(0));
      add_transposed_product(dscores_, rows, cols, queries, dk_.from(first, 0), scores_.floats(0));
      multiply_block(dscores_, rows, keys_.from(first), dq_, first > 0);
    }
    store_block(dq_, rows, shape_.depth, all_.dq.matrix(sample, head, top));
  }

  // Turns a row of scores into its weights, and the gradient of those into that of the scores.
  BERTH_KERNEL void differentiate(int64_t row, int64_t visible, int64_t width, float log_sum, float mean,
                                  const RowDropout& dropout) const {
    float* const scores = scores_.floats(row);
    const float* const dweights = dweights_.floats(row);
    const float scale = in_.scale;
    std::fill(scores + visible, scores + width, -INFINITY);
    specialize(dtype_, [&](DType dtype) BERTH_INLINE {
      const Buffer weights{weights_.from(row, 0).data, dtype};
      const Buffer dscores{dscores_.from(row, 0).data, dtype};
      for_packets(width, [&]<class L>(L /*lane*/, int64_t col) BERTH_INLINE {
        const L share = exp_or_zero(load<L>(scores, col) * L(scale) - L(log_sum));
        const L factor = dropout.factors<L>(col);
        store(dscores, col, share * (load<L>(dweights, col) * factor - L(mean)) * L(scale));
        store(weights, col, share * factor);
      });
    });
  }

  const AttentionBackward& all_;
  const AttentionForward& in_;
  const AttentionShape& shape_;
  DType dtype_;
  PackedHead transposed_keys_;
  PackedHead transposed_values_;
  PackedHead keys_;
  Tile queries_;
  Tile dy_;
  float* packed_queries_;
  float* packed_dy_;
  Tile scores_;
  Tile dweights_;
  Tile weights_;
  Tile dscores_;
  Tile dq_;
  Tile dk_;
  Tile dv_;
};

// Gives each of `parts` shares of each head to a Pass, in its thread's memory.
template <class Pass, class K>
void run_heads(const K& kernel, const AttentionShape& shape, int64_t heads, int64_t parts, Scratch& scratch) {
  Scratch measure;
  [[maybe_unused]] const Pass sized(kernel, measure);
  const auto memory = scratch.take_per_thread<std::byte>(static_cast<int64_t>(measure.taken()));
  if (scratch.measuring()) return;
  // Fewer multiplications than this are done before another thread could have started on them.
  constexpr double kTaskWork = 1 << 17;
  const double work =
      static_cast<double>(shape.queries * shape.keys) * static_cast<double>(shape.depth + shape.value_depth);
  const auto per_task = static_cast<int64_t>(std::clamp(kTaskWork / work, 1.0, 64.0));
  parallel_for(divide_up(heads * parts, per_task), [&](int64_t task, int thread) {
    Scratch own(memory[thread]);
    Pass pass(kernel, own);
    for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, heads * parts); ++i) {
      pass.run(i / parts, i % parts, parts);
    }
  });
}

}  // namespace

bool fused_attention_pays(const AttentionShape& shape, bool trains) {
  // A few queries do not repay packing the keys. The gradient has a task for each head of the keys, and a few long ones
  // would leave most threads idle. Counting the threads here would make results depend on their number.
  const bool has_few_tasks =
      shape.samples * shape.key_heads < 4 && shape.group() * shape.queries * shape.keys > 1 << 20;
  return shape.queries >= 4 && !(trains && has_few_tasks);
}

void run(const AttentionForward& kernel, Scratch& scratch) {
  const AttentionShape& shape = kernel.shape;
  const int64_t heads = shape.samples * shape.heads;
  // Each part packs the keys again.
  const int64_t wanted = num_threads() == 1 ? 1 : divide_up(4 * num_threads(), heads);
  run_heads<Forward>(kernel, shape, heads, std::min(wanted, divide_up(shape.queries, 4 * kBlockTokens)), scratch);
}

void run(const AttentionBackward& kernel, Scratch& scratch) {
  const AttentionShape& shape = kernel.forward.shape;
  run_heads<Backward>(kernel, shape, shape.samples * shape.key_heads, 1, scratch);
}

}  // namespace berth::kernels::cpu
