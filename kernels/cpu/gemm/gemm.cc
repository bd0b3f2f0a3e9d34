#include "kernels/cpu/gemm/gemm.h"

#include <algorithm>

#include "berth/host/thread_pool.h"
#include "kernels/cpu/gemm/amx.h"

namespace berth::kernels::cpu {
namespace {

constexpr int kLanes = Packet::kWidth;

// What one pass over the operands takes from each word.
enum class Part : uint8_t { kFloat, kPair, kFirstHalf, kSecondHalf };

template <Part kPart>
BERTH_KERNEL Packet take(Packet words) {
  const auto bits = reinterpret_cast<Bits>(words.part[0]);
  if constexpr (kPart == Part::kFirstHalf) words.part[0] = reinterpret_cast<Register>(bits << 16);
  if constexpr (kPart == Part::kSecondHalf) words.part[0] = reinterpret_cast<Register>(bits & 0xFFFF0000);
  return words;
}

template <Part kPart>
BERTH_KERNEL Packet add_product(Packet sum, Packet a, Packet b) {
#ifdef __AVX512F__
  if constexpr (kPart == Part::kPair) {
    // The intrinsic would need the whole module compiled for the processors that have it.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.part[0]) : "v"(a.part[0]), "v"(b.part[0]));
    return sum;
  }
#endif
  return sum + a * b;
}

template <Part kPart, int kRows, int kPackets>
BERTH_KERNEL void add_products(const Product& p, const float* const (&left)[kRows], const float* right,
                               const float* ahead, Packet (&sums)[kRows][kPackets]) {
  const int64_t step = p.left_step;
  for (int64_t run = 0; run < p.runs; ++run) {
    int64_t at = p.run_starts[run];
    const float* const end = right + p.run_length * kPackets * kLanes;
    do {
      Packet columns[kPackets];
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) columns[j] = take<kPart>(load<Packet>(right, j * kLanes));
      BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
        const Packet value = take<kPart>(Packet(left[i][at]));
        BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = add_product<kPart>(sums[i][j], value, columns[j]);
      }
      if constexpr (kPackets > 2) __builtin_prefetch(ahead, 0, 2);
      ahead += kLanes;
      at += step;
      right += kPackets * kLanes;
    } while (right != end);
  }
}

// Stores a tile that is not float32, or is cut off by the last column.
template <int kPackets>
[[gnu::noinline]] void store_tile(const Product& p, int64_t row, int rows, int64_t col, const Packet* tile) {
  const int64_t count = p.panels.cols - col;
  const int64_t* const out_rows = p.out_rows + row;
  const bool accumulate = p.accumulate;
  const auto store_as = [&](const Buffer out, int64_t cols) BERTH_INLINE {
    for (int i = 0; i < rows; ++i) {
      const int64_t at = out_rows[i] + col;
      BERTH_UNROLL for (int j = 0; j < kPackets * kLanes; j += kLanes, ++tile) {
        store_up_to(out, at + j, accumulate ? *tile + load_up_to(out, at + j, cols - j) : *tile, cols - j);
      }
    }
  };
  if (p.out.dtype == DType::kBFloat16 && count >= kPackets * kLanes) {
    store_as({p.out.data, DType::kBFloat16}, kPackets * kLanes);
  } else {
    store_as(p.out, count);
  }
}

template <int kRows, int kPackets, Part... kPasses>
BERTH_KERNEL void multiply_tile(const Product& p, int64_t row, int64_t col, const float* right, const float* ahead,
                                const Packet* bias, bool plain) {
  Packet sums[kRows][kPackets];
  const float* left[kRows];
  BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
    left[i] = p.left + p.left_rows[row + i];
    BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = bias[j];
  }
  (add_products<kPasses>(p, left, right, ahead, sums), ...);

  if (!plain) {
    Packet tile[kRows * kPackets];
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) tile[i * kPackets + j] = sums[i][j];
    }
    return store_tile<kPackets>(p, row, kRows, col, tile);
  }
  float* const out = static_cast<float*>(p.out.data) + col;
  const int64_t* const out_rows = p.out_rows + row;
  if (p.accumulate) {
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) {
        sums[i][j] = sums[i][j] + load<Packet>(out + out_rows[i], j * kLanes);
      }
    }
  }
  BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
    float* const to = out + out_rows[i];
    BERTH_UNROLL for (int j = 0; j < kPackets; ++j) store(to, j * kLanes, sums[i][j]);
  }
}

// Takes rows from `row` on in tiles of kRows, and leaves what remains to smaller tiles.
template <int kRows, int kPackets, Part... kPasses>
[[gnu::noinline]] void multiply_rows(const Product& p, int64_t row, int64_t col, const Packet* bias) {
  const float* right = p.right + col * p.panels.depth;
  const bool plain = p.out.dtype == DType::kFloat32 && col + kPackets * kLanes <= p.panels.cols;
  // Four rows twice are faster than six and two, as two rows cannot hide the latency of an addition.
  const int64_t end = p.rows - (kRows == kTileRows && p.rows > kRows && p.rows % kRows == 2 ? 8 : 0);
  for (; row + kRows <= end; row += kRows) {
    if (p.prefetcher != nullptr) p.prefetcher->advance(p.panels.depth * kRows * kPackets * kLanes);
    // The first tiles each prefetch a part of the next panel, which follows this one in memory.
    const int64_t part = row / kTileRows;
    const float* ahead = right + (part < kPackets ? kPackets + part : 0) * p.panels.depth * kLanes;
    multiply_tile<kRows, kPackets, kPasses...>(p, row, col, right, ahead, bias, plain);
  }
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_rows<kRows == kTileRows ? 4 : kRows - 1, kPackets, kPasses...>(p, row, col, bias);
  }
}

template <int kPackets>
void store_panel(const Product& p, int64_t row, int rows, int64_t col, int64_t width, const Packet* tile) {
  if constexpr (kPackets > 1) {
    if (width < kPackets * kLanes) return store_panel<kPackets - 1>(p, row, rows, col, width, tile);
  }
  store_tile<kPackets>(p, row, rows, col, tile);
}

bool has_fast_dot_product() {
#ifdef __AVX512F__
  // Intel's processors have the instruction too, but it is no faster there than two float32 multiplications.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <int kPackets>
void multiply_panel(const Product& p, int64_t col, int64_t width) {
  if constexpr (kPackets > 1) {
    if (width < kPackets * kLanes) return multiply_panel<kPackets - 1>(p, col, width);
  }
  Packet bias[kPackets];
  for (int j = 0; j < kPackets; ++j) bias[j] = bias_at(p, col + j * kLanes);
  if (!p.pairs) return multiply_rows<kTileRows, kPackets, Part::kFloat>(p, 0, col, bias);
#ifdef __AVX512F__
  if (has_fast_dot_product()) return multiply_rows<kTileRows, kPackets, Part::kPair>(p, 0, col, bias);
#endif
  multiply_rows<kTileRows, kPackets, Part::kFirstHalf, Part::kSecondHalf>(p, 0, col, bias);
}

}  // namespace

bool has_fast_pairs() { return has_amx() || has_fast_dot_product(); }

void store_sums(const Product& product, int64_t row, int rows, int64_t col, int64_t width, const float* sums) {
  store_panel<kTilePackets>(product, row, rows, col, width, reinterpret_cast<const Packet*>(sums));
}

void multiply(const Product& product, int64_t part, int64_t parts) {
  const int64_t count = product.panels.count();
  if (product.pairs && has_amx()) return multiply_with_amx(product, part * count / parts, (part + 1) * count / parts);
  int64_t col = product.panels.first_col(part * count / parts);
  for (int64_t panel = part * count / parts, end = (part + 1) * count / parts; panel < end; ++panel) {
    const int64_t next = product.panels.first_col(panel + 1);
    multiply_panel<kTilePackets>(product, col, next - col);
    col = next;
  }
}

int64_t panel_parts(const Panels& panels, int64_t tasks) {
  return num_threads() == 1 ? 1 : std::min(divide_up(2 * num_threads(), tasks), panels.count());
}

void fill_multiples(int64_t* table, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; ++i) table[i] = i * step;
}

}  // namespace berth::kernels::cpu
