// The 36 matrix products between a Winograd convolution's transforms.
//
// They have few rows and a short depth, so the set-up of multiply() would take as long as their arithmetic. Both
// operands' layouts are free here, which puts the rows at constant distances: a tile needs no pointer for each, and can
// be twice as tall.
#pragma once

#include "kernels/cpu/gemm/packing.h"

namespace berth::kernels::cpu {

// The transformed weights of one point are panels of this many columns, but for a last one of a single packet. Each
// holds all its `depth` rows together.
inline constexpr int64_t kPointPanelCols = int64_t{2} * Packet::kWidth;

// Each point's tiles are [packet of channels, row, lane], with room for `max_rows` rows.
struct PointProducts {
  int points = 0;
  int64_t rows = 0;
  int64_t max_rows = 0;
  int64_t depth = 0;
  // Point p's inputs start at `tiles + (p + 1) * tile_step`. Its results go one step before them, over the previous
  // point's inputs, which halves what has to stay in the cache.
  float* tiles = nullptr;
  int64_t tile_step = 0;
  const float* weights = nullptr;
  int64_t weight_step = 0;
  // The columns to compute, from the start of a panel to the end of one.
  int64_t first_col = 0;
  int64_t end_col = 0;
};

// Advances the prefetcher by points * rows * depth * (end_col - first_col).
void multiply_points(const PointProducts& products, Prefetcher& prefetcher);

}  // namespace berth::kernels::cpu
