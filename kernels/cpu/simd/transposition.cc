#include "kernels/cpu/simd/transposition.h"

#include <algorithm>
#include <utility>

#include "berth/host/thread_pool.h"
#include "kernels/cpu/gemm/packing.h"

namespace berth::kernels::cpu {
namespace {

constexpr int kLanes = Packet::kWidth;

// to[j, i] = from[i, j], for i below `height` and j below `width`.
struct Tile {
  const float* from;
  int64_t from_pitch;
  float* to;
  int64_t to_pitch;
  int64_t height;
  int64_t width;
  bool accumulate;

  BERTH_KERNEL void copy_singly(int64_t first_i, int64_t first_j, int64_t end_j) const {
    for (int64_t j = first_j; j < end_j; ++j) {
      for (int64_t i = first_i; i < height; ++i) {
        const float value = from[i * from_pitch + j];
        to[j * to_pitch + i] = accumulate ? value + to[j * to_pitch + i] : value;
      }
    }
  }

  BERTH_KERNEL void copy() const {
    const int64_t whole_height = height / kLanes * kLanes;
    const int64_t whole_width = width / kLanes * kLanes;
    for (int64_t j = 0; j < whole_width; j += kLanes) {
      for (int64_t i = 0; i < whole_height; i += kLanes) {
        transpose_block(from + i * from_pitch + j, from_pitch, to + j * to_pitch + i, to_pitch, accumulate);
      }
    }
    copy_singly(whole_height, 0, whole_width);
    copy_singly(0, whole_width, width);
  }
};

}  // namespace

bool copy_in_tiles(const Elementwise<Copy>& kernel) {
  const Strided& from = kernel.inputs[0];
  const Strided& to = kernel.out;
  if (from.buffer.dtype != DType::kFloat32 || to.buffer.dtype != DType::kFloat32) return false;
  if (to.col_stride != 1 || from.col_stride <= 1) return false;
  RowAxes others = kernel.axes;
  const int64_t axis = std::find(from.row_strides, from.row_strides + others.count, 1) - from.row_strides;
  if (axis == others.count) return false;
  const int64_t width = std::exchange(others.sizes[axis], 1);

  // A tile has about 4,096 elements, so that both its sides stay in the first-level cache.
  const int64_t tile_height = std::min<int64_t>(kernel.cols, std::max<int64_t>(64, round_up(4096 / width, kLanes)));
  const int64_t tile_width = std::min(width, std::max<int64_t>(64, round_up(4096 / tile_height, kLanes)));
  const int64_t down = divide_up(kernel.cols, tile_height);
  const int64_t across = divide_up(width, tile_width);
  const int64_t tiles = kernel.rows / width * across * down;
  const int64_t per_task = divide_up(65536, tile_height * tile_width);
  parallel_for(divide_up(tiles, per_task), [&](int64_t task, int /*thread*/) {
    for (int64_t tile = task * per_task; tile < std::min((task + 1) * per_task, tiles); ++tile) {
      const int64_t i = tile % down * tile_height;
      const int64_t j = tile / down % across * tile_width;
      const RowStarts<1> starts(others, tile / down / across, &from, to);
      Tile{static_cast<const float*>(from.buffer.data) + starts.inputs[0] + i * from.col_stride + j,
           from.col_stride,
           static_cast<float*>(to.buffer.data) + starts.out + j * to.row_strides[axis] + i,
           to.row_strides[axis],
           std::min(tile_height, kernel.cols - i),
           std::min(tile_width, width - j),
           kernel.accumulate}
          .copy();
    }
  });
  return true;
}

}  // namespace berth::kernels::cpu
