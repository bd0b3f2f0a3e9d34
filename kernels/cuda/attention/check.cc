#include "kernels/cuda/attention/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "host/divide_up.h"

namespace berth::kernels::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 16 << 20;

// Places the operands from `memory` on, which may be null, and gives their bytes.
size_t lay_out(const AttentionKind& kind, std::byte* memory, AttentionBackward& all) {
  constexpr int64_t kQueries = 139;
  const int64_t keys = kind.is_square ? kQueries : kQueries + 18;
  AttentionForward& in = all.forward;
  in.shape = {2,
              kind.is_grouped ? 4 : 2,
              2,
              kQueries,
              keys,
              kind.depth,
              kind.value_depth,
              kind.causal,
              kind.has_offset ? keys - kQueries : 0};
  const AttentionShape& shape = in.shape;
  size_t used = 0;
  const auto take = [&](size_t bytes) -> void* {
    std::byte* const first = memory == nullptr ? nullptr : memory + used;
    used += divide_up(static_cast<int64_t>(bytes), 256) * 256;
    return first;
  };
  const auto by_token = [&](int64_t heads, int64_t tokens, int64_t depth, int64_t gap) {
    const int64_t step = heads * depth + gap;
    return Heads{{take(shape.samples * tokens * step * sizeof(uint16_t)), kind.dtype}, tokens * step, depth, step};
  };
  in.q = by_token(shape.heads, kQueries, shape.depth, 8);
  in.k = by_token(shape.key_heads, keys, shape.depth, 16);
  in.v = by_token(shape.key_heads, keys, shape.value_depth, 24);
  in.y = by_token(shape.heads, kQueries, shape.value_depth, 0);
  all.dy = by_token(shape.heads, kQueries, shape.value_depth, 0);
  all.dq = by_token(shape.heads, kQueries, shape.depth, 0);
  all.dk = by_token(shape.key_heads, keys, shape.depth, 0);
  all.dv = by_token(shape.key_heads, keys, shape.value_depth, 0);
  if (kind.trains) in.log_sums = static_cast<float*>(take(shape.samples * shape.heads * kQueries * sizeof(float)));
  in.key = static_cast<uint64_t*>(take(sizeof(uint64_t)));
  // The scores then have a deviation of about 1.5.
  in.scale = 4.5F / std::sqrt(static_cast<float>(shape.depth));
  in.dropout = from_bits(kind.dropout_bits);
  return used;
}

// Calls visit(token, column, place) for each element in packed order, where `place` is its offset in `x`.
template <class Visit>
void for_each_element(const AttentionShape& shape, const Heads& x, bool is_per_key, int64_t depth, const Visit& visit) {
  const int64_t heads = is_per_key ? shape.key_heads : shape.heads;
  for (int64_t head = 0; head < shape.samples * heads; ++head) {
    for (int64_t token = 0; token < (is_per_key ? shape.keys : shape.queries); ++token) {
      const int64_t first = head / heads * x.sample_step + head % heads * x.head_step + token * x.token_step;
      for (int64_t col = 0; col < depth; ++col) visit(token, col, first + col);
    }
  }
}

struct Tensors {
  std::vector<float> q, k, v, y;
};

// Fills in x.y, and the gradients of q, k and v from dx.y.
void compute_plainly(const AttentionForward& in, const std::vector<bool>& kept, Tensors& x, Tensors& dx) {
  const AttentionShape& shape = in.shape;
  const int64_t depth = shape.depth;
  const int64_t width = shape.value_depth;
  const auto dot = [](const float* a, const float* b, int64_t count) {
    return std::inner_product(a, a + count, b, 0.0);
  };
  const auto add = [](float* to, double factor, const float* from, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] += static_cast<float>(factor) * from[i];
  };
  x.y.resize(dx.y.size());
  dx.q.resize(x.q.size());
  dx.k.resize(x.k.size());
  dx.v.resize(x.v.size());
  for (int64_t row = 0; row < shape.samples * shape.heads * shape.queries; ++row) {
    const int64_t first = row / shape.queries / shape.group() * shape.keys;
    const int64_t visible = shape.visible_keys(row % shape.queries);
    const auto gain = [&](int64_t key) { return kept[row * shape.keys + key] ? 1 / (1.0 - in.dropout) : 0; };
    std::vector<double> shares(visible);
    for (int64_t key = 0; key < visible; ++key) {
      shares[key] = std::exp(in.scale * dot(&x.q[row * depth], &x.k[(first + key) * depth], depth));
    }
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    for (int64_t key = 0; key < visible; ++key) {
      shares[key] /= total;
      add(&x.y[row * width], shares[key] * gain(key), &x.v[(first + key) * width], width);
    }
    if (in.log_sums == nullptr) continue;
    const float* dy = &dx.y[row * width];
    const double mean = dot(dy, &x.y[row * width], width);
    for (int64_t key = 0; key < visible; ++key) {
      const double dscore = shares[key] * (gain(key) * dot(dy, &x.v[(first + key) * width], width) - mean) * in.scale;
      add(&dx.v[(first + key) * width], shares[key] * gain(key), dy, width);
      add(&dx.q[row * depth], dscore, &x.k[(first + key) * depth], depth);
      add(&dx.k[(first + key) * depth], dscore, &x.q[row * depth], depth);
    }
  }
}

// Rounding to bfloat16 moves a value by up to 2^-9 of its size, and happens several times.
bool agree(const std::vector<float>& actual, const std::vector<float>& expected) {
  float largest = 0;
  for (const float value : expected) largest = std::max(largest, std::abs(value));
  return std::ranges::equal(actual, expected, [&](float a, float b) { return std::abs(a - b) <= largest * 0x1p-5F; });
}

}  // namespace

size_t AttentionCheck::bytes(const AttentionKind& kind) {
  AttentionBackward unused;
  return lay_out(kind, nullptr, unused) + kWorkspaceBytes;
}

AttentionCheck::AttentionCheck(const AttentionKind& kind, Executor& executor, Backend& backend,
                               std::span<std::byte> memory)
    : executor_(executor), backend_(backend) {
  require_scratch(bytes(kind), memory);
  scratch_ = memory.subspan(lay_out(kind, memory.data(), operands_));
}

AttentionCheck::Values AttentionCheck::write(const Heads& to, bool is_per_key, int64_t depth,
                                             const std::function<float(int64_t, int64_t)>& value) {
  const AttentionShape& shape = operands_.forward.shape;
  // The gaps hold NaN.
  std::vector<uint16_t> bits(shape.samples * to.sample_step, UINT16_MAX);
  const Buffer host{bits.data(), to.buffer.dtype};
  Values values;
  for_each_element(shape, to, is_per_key, depth, [&](int64_t token, int64_t col, int64_t place) {
    kernels::store(host, place, value(token, col));
    values.push_back(load<float>(host, place));
  });
  backend_.upload(to.buffer.data, bits.data(), bits.size() * sizeof(uint16_t));
  return values;
}

AttentionCheck::Values AttentionCheck::read(const Heads& from, bool is_per_key, int64_t depth) {
  const AttentionShape& shape = operands_.forward.shape;
  std::vector<uint16_t> bits(shape.samples * from.sample_step);
  backend_.download(bits.data(), from.buffer.data, bits.size() * sizeof(uint16_t));
  Values values;
  for_each_element(shape, from, is_per_key, depth, [&](int64_t /*token*/, int64_t /*col*/, int64_t place) {
    values.push_back(load<float>(Buffer{bits.data(), from.buffer.dtype}, place));
  });
  return values;
}

// cuDNN has its own random numbers. With equal scores, and values that are rows of an identity matrix, each column of
// the result shows the fate of one key.
std::vector<bool> AttentionCheck::find_kept(uint32_t stream) {
  AttentionForward in = operands_.forward;
  in.stream = stream;
  const AttentionShape& shape = in.shape;
  const int64_t rows = shape.samples * shape.heads * shape.queries;
  std::vector<bool> kept(rows * shape.keys, true);
  if (in.dropout == 0) return kept;
  const auto zero = [](int64_t /*token*/, int64_t /*col*/) { return 0.0F; };
  write(in.q, false, shape.depth, zero);
  write(in.k, true, shape.depth, zero);
  for (int64_t first = 0; first < shape.keys; first += shape.value_depth) {
    write(in.v, true, shape.value_depth, [&](int64_t key, int64_t col) { return key == first + col ? 1.0F : 0.0F; });
    executor_.execute(in, {}, scratch_);
    const Values y = read(in.y, false, shape.value_depth);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t end = std::min(first + shape.value_depth, shape.visible_keys(row % shape.queries));
      for (int64_t key = first; key < end; ++key) {
        kept[row * shape.keys + key] = y[row * shape.value_depth + key - first] != 0;
      }
    }
  }
  return kept;
}

std::string AttentionCheck::find_fault() {
  const AttentionForward& in = operands_.forward;
  const AttentionShape& shape = in.shape;
  const uint64_t key = 0x9E3779B97F4A7C15;
  backend_.upload(const_cast<uint64_t*>(in.key), &key, sizeof key);
  const std::vector<bool> kept = find_kept(0);
  if (in.dropout > 0) {
    double visible = 0;
    for (int64_t query = 0; query < shape.queries; ++query) {
      visible += static_cast<double>(shape.samples * shape.heads * shape.visible_keys(query));
    }
    const auto dropped = static_cast<double>(std::count(kept.begin(), kept.end(), false));
    // Five standard deviations are little enough to show a probability that was rounded to sixteenths.
    const double allowed = 5 * std::sqrt(in.dropout * (1.0 - in.dropout) / visible) + 1e-4;
    if (std::abs(dropped / visible - in.dropout) > allowed) {
      return fmt::format("it dropped {:.3f} of the weights, not {}", dropped / visible, in.dropout);
    }
    if (dropped > 0 && kept == find_kept(1)) return "it drops the same weights in every call";
  }

  std::minstd_rand generator;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the check is the same every time.
  const auto noise = [&](int64_t /*token*/, int64_t /*col*/) {
    return static_cast<float>(generator() % 255) / 127 - 1;
  };
  const auto nothing = [](int64_t /*token*/, int64_t /*col*/) { return NAN; };
  Tensors x{write(in.q, false, shape.depth, noise), write(in.k, true, shape.depth, noise),
            write(in.v, true, shape.value_depth, noise)};
  Tensors dx{.y = write(operands_.dy, false, shape.value_depth, noise)};
  compute_plainly(in, kept, x, dx);

  write(in.y, false, shape.value_depth, nothing);
  executor_.execute(in, {}, scratch_);
  if (!agree(read(in.y, false, shape.value_depth), x.y)) return "its result is wrong";
  if (in.log_sums == nullptr) return {};

  write(operands_.dq, false, shape.depth, nothing);
  write(operands_.dk, true, shape.depth, nothing);
  write(operands_.dv, true, shape.value_depth, nothing);
  executor_.execute(operands_, {}, scratch_);
  if (!agree(read(operands_.dq, false, shape.depth), dx.q)) return "the gradient of its queries is wrong";
  if (!agree(read(operands_.dk, true, shape.depth), dx.k)) return "the gradient of its keys is wrong";
  return agree(read(operands_.dv, true, shape.value_depth), dx.v) ? "" : "the gradient of its values is wrong";
}

}  // namespace berth::kernels::cuda
