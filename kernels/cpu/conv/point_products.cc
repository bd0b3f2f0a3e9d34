#include "kernels/cpu/conv/point_products.h"

#include <algorithm>
#include <array>
#include <utility>

namespace berth::kernels::cpu {
namespace {

constexpr int kLanes = Packet::kWidth;
// With two packets in each, the sums leave three or four registers for the operands.
constexpr int kMaxRows = kTilePackets == 4 ? 14 : 6;
// The weights are read in order, and a network's are too many for the cache. This many floats hide memory's latency.
constexpr int kAhead = 4096;

template <int kRows, int kPackets>
void multiply_tile(const float* left, const float* right, float* out, int64_t depth, int64_t packet_step) {
  Packet sums[kRows][kPackets];
  BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
    BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = Packet(0.0F);
  }
  for (; depth > 0; depth -= kLanes, left += packet_step) {
    const float* lane = left;
    const float* const end = left + std::min<int64_t>(depth, kLanes);
    do {
      Packet columns[kPackets];
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) columns[j] = load<Packet>(right, j * kLanes);
      BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
        const Packet value(lane[i * kLanes]);
        BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = sums[i][j] + value * columns[j];
      }
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) __builtin_prefetch(right + kAhead + j * kLanes, 0, 2);
      right += kPackets * kLanes;
    } while (++lane != end);
  }
  BERTH_UNROLL for (int j = 0; j < kPackets; ++j) {
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) store(out + j * packet_step, i * kLanes, sums[i][j]);
  }
}

template <int kPackets, int... kFewer>
constexpr auto tile_functions(std::integer_sequence<int, kFewer...> /*rows*/) {
  return std::array{multiply_tile<kFewer + 1, kPackets>...};
}

// By the packets and the rows, each less one.
constexpr std::array kTileFunctions{tile_functions<1>(std::make_integer_sequence<int, kMaxRows>()),
                                    tile_functions<2>(std::make_integer_sequence<int, kMaxRows>())};

}  // namespace

void multiply_points(const PointProducts& products, Prefetcher& prefetcher) {
  const PointProducts p = products;
  const int64_t height = divide_up(p.rows, divide_up(p.rows, kMaxRows));
  for (int point = 0; point < p.points; ++point) {
    float* const results = p.tiles + point * p.tile_step;
    const float* const weights = p.weights + point * p.weight_step;
    for (int64_t col = p.first_col; col < p.end_col; col += kPointPanelCols) {
      const int64_t width = std::min(kPointPanelCols, p.end_col - col);
      for (int64_t row = 0; row < p.rows; row += height) {
        const int64_t rows = std::min(height, p.rows - row);
        prefetcher.advance(rows * p.depth * width);
        kTileFunctions[width / kLanes - 1][rows - 1](results + p.tile_step + row * kLanes, weights + col * p.depth,
                                                     results + col * p.max_rows + row * kLanes, p.depth,
                                                     p.max_rows * kLanes);
      }
    }
  }
}

}  // namespace berth::kernels::cpu
