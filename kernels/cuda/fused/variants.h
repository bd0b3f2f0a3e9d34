// The compiled forms of the fused convolution kernels, and how a launch lays one over a card. Nothing here needs CUDA.
//
// A block keeps the weights for some of the result's channels in shared memory, and walks over tiles of pixels. While
// it multiplies one tile, the next is being copied in. Backward, further warps sum the weight gradient from the same
// tiles, in registers.
#pragma once

#include <cstddef>
#include <iterator>

#include "kernels/cuda/kernels/lanes.h"
#include "kernels/shared/lane.h"

namespace berth::kernels::cuda {

// The tensor cores multiply a matrix of kMmaRows by kMmaDepth with one of kMmaDepth by kMmaCols.
inline constexpr int kMmaRows = 16;
inline constexpr int kMmaCols = 8;
inline constexpr int kMmaDepth = 16;

inline constexpr int kTileWidth = 20;
// This many warps share a tile's pixels. With kMmaRows pixels each, they cover four rows.
inline constexpr int kPixelWarps = 5;
inline constexpr int kStages = 2;

// The bytes between two rows of 16-bit values in shared memory. The padding spreads eight rows over all the banks.
BERTH_KERNEL constexpr int padded_row_bytes(int values) { return 2 * values + 16; }

// A stem has one group, three input channels and a stride of 2. See stem.h and depthwise.h.
enum class FusedKind : uint8_t { kDense, kDepthwise, kStem };

inline constexpr int kStemColours = 3;
inline constexpr int kStemPixelBytes = 8;  // In shared memory.

struct FusedVariant {
  FusedKind kind = FusedKind::kDense;
  int kernel = 1;
  int stride = 1;
  // A warp makes this many times kMmaRows pixels by that many times kMmaCols channels of the result.
  int pixel_tiles = 1;
  int channel_tiles = 2;
  int channel_warps = 1;
  // Backward only. A group has a warp for each row of the kernel, and sums the weight gradient of this many times
  // kMmaRows of dy's channels. A stem has no other warps, and its groups share out the pixels instead.
  int dy_tiles = 0;
  int max_groups = 0;
  // A multiprocessor has the registers for this many blocks.
  int resident_blocks = 1;

  constexpr bool is_backward() const { return dy_tiles > 0; }
  constexpr int block_channels() const { return channel_warps * channel_tiles * kMmaCols; }
  constexpr bool is_stem() const { return kind == FusedKind::kStem; }
  constexpr bool makes_data_gradient() const { return is_backward() && !is_stem(); }
  constexpr int threads(int groups) const {
    return ((is_backward() && is_stem() ? 0 : kPixelWarps * channel_warps) + kernel * groups) * kWarpThreads;
  }
  constexpr int tile_height() const { return pixel_tiles * kMmaRows * kPixelWarps / kTileWidth; }
  // Tiles lie on the convolution's result in both directions. Forward, a tile reads a window of x. Backward, it reads a
  // window of dy, and writes `stride` times its own height and width of dx.
  constexpr int window_side(int tile_side) const {
    return makes_data_gradient() && stride == 2 ? tile_side + 1 : (tile_side - 1) * stride + kernel;
  }
  constexpr int window_height() const { return window_side(tile_height()); }
  constexpr int window_width() const {
    return is_stem() ? (kTileWidth - 1) * stride + stem_depth() / 4 : window_side(kTileWidth);
  }
  constexpr int stem_depth() const { return (4 * kernel + kMmaDepth - 1) / kMmaDepth * kMmaDepth; }
};

// Of two that suit a layer equally well, the earlier one is taken.
inline constexpr FusedVariant kForwardVariants[] = {
    {.kernel = 1, .pixel_tiles = 2, .channel_tiles = 4, .resident_blocks = 3},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 4, .channel_warps = 2, .resident_blocks = 2},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 10, .resident_blocks = 2},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 8, .channel_warps = 2},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 2, .resident_blocks = 4},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 4, .resident_blocks = 3},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 4, .channel_warps = 2},
    {.kernel = 3, .pixel_tiles = 1, .channel_tiles = 4, .channel_warps = 2},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 10},
    {.kernel = 3, .stride = 2, .pixel_tiles = 1, .channel_tiles = 4, .resident_blocks = 4},
    {.kernel = 3, .stride = 2, .pixel_tiles = 2, .channel_tiles = 4, .channel_warps = 2},
    {.kernel = 3, .stride = 2, .pixel_tiles = 1, .channel_tiles = 4, .channel_warps = 2},
    {.kind = FusedKind::kDepthwise, .kernel = 3, .pixel_tiles = 2, .channel_tiles = 4, .resident_blocks = 3},
    {.kind = FusedKind::kDepthwise, .kernel = 3, .stride = 2, .channel_tiles = 4, .resident_blocks = 3},
    {.kind = FusedKind::kStem, .kernel = 3, .stride = 2, .pixel_tiles = 2, .channel_tiles = 2, .resident_blocks = 4},
    {.kind = FusedKind::kStem, .kernel = 3, .stride = 2, .pixel_tiles = 2, .channel_tiles = 4, .resident_blocks = 3},
    {.kind = FusedKind::kStem, .kernel = 7, .stride = 2, .pixel_tiles = 2, .channel_tiles = 4, .channel_warps = 2}};

inline constexpr FusedVariant kBackwardVariants[] = {
    {.kernel = 1, .pixel_tiles = 2, .channel_tiles = 4, .dy_tiles = 1, .max_groups = 2, .resident_blocks = 2},
    {.kernel = 1, .pixel_tiles = 2, .channel_tiles = 6, .dy_tiles = 1, .max_groups = 6},
    {.kernel = 1, .pixel_tiles = 2, .channel_tiles = 4, .channel_warps = 2, .dy_tiles = 1, .max_groups = 4},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 8, .dy_tiles = 2, .max_groups = 4},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 10, .dy_tiles = 1, .max_groups = 5},
    {.kernel = 1, .pixel_tiles = 1, .channel_tiles = 4, .dy_tiles = 4, .max_groups = 4},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 2, .dy_tiles = 1, .max_groups = 1, .resident_blocks = 2},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 4, .dy_tiles = 2, .max_groups = 2},
    {.kernel = 3, .pixel_tiles = 1, .channel_tiles = 4, .dy_tiles = 2, .max_groups = 2},
    {.kernel = 3, .pixel_tiles = 2, .channel_tiles = 2, .dy_tiles = 5, .max_groups = 1},
    {.kernel = 3, .pixel_tiles = 1, .channel_tiles = 2, .dy_tiles = 4, .max_groups = 2},
    {.kernel = 3, .stride = 2, .pixel_tiles = 2, .channel_tiles = 2, .dy_tiles = 2, .max_groups = 2},
    {.kernel = 3, .stride = 2, .pixel_tiles = 1, .channel_tiles = 4, .dy_tiles = 2, .max_groups = 2},
    {.kernel = 3, .stride = 2, .pixel_tiles = 1, .channel_tiles = 2, .dy_tiles = 4, .max_groups = 2},
    // clang-format off
    {.kind = FusedKind::kDepthwise, .kernel = 3, .channel_tiles = 4, .dy_tiles = 2, .max_groups = 1,
     .resident_blocks = 2},
    {.kind = FusedKind::kDepthwise, .kernel = 3, .stride = 2, .channel_tiles = 2, .channel_warps = 2, .dy_tiles = 1,
     .max_groups = 2},
    {.kind = FusedKind::kStem, .kernel = 3, .stride = 2, .pixel_tiles = 4, .channel_tiles = 2, .dy_tiles = 1,
     .max_groups = 3, .resident_blocks = 2},
    {.kind = FusedKind::kStem, .kernel = 3, .stride = 2, .pixel_tiles = 2, .channel_tiles = 4, .dy_tiles = 2,
     .max_groups = 3, .resident_blocks = 2},
    {.kind = FusedKind::kStem, .kernel = 7, .stride = 2, .pixel_tiles = 2, .channel_tiles = 4, .dy_tiles = 2,
     .max_groups = 1, .resident_blocks = 2}};
// clang-format on

template <bool kBackward>
inline constexpr int kVariantCount = kBackward ? std::size(kBackwardVariants) : std::size(kForwardVariants);

// A batch of images as the tiles see it. A 1x1 convolution has no neighbours, so its pixels are folded into one image
// that is as wide as a tile, and whose last row may be incomplete.
struct Frame {
  int height = 0;
  int width = 0;
  int pixels = 0;  // Of the whole batch.
};

// The floats that a block leaves for the one that finishes the sums: two for each channel, and its number of pixels.
BERTH_KERNEL constexpr int record_floats(int block_channels) { return 2 * block_channels + 4; }

// The grid has `blocks` by `channel_blocks` blocks, and each has at least one tile.
struct FusedGrid {
  static constexpr int kMaxChannelBlocks = 64;

  int variant = 0;
  int threads = 0;
  int blocks = 0;
  int channel_blocks = 0;

  Frame x;
  Frame y;
  int tiles_across = 0;
  int tiles_in_image = 0;
  int tiles = 0;
  // The channels that are summed over, rounded up to kMmaDepth: x's forward, and dy's backward. For a depthwise layer
  // they are the block's own, and for a stem the values of a row of the kernel.
  int depth = 0;

  // Shared memory holds the weights, the stages, and then forward a pivot for each channel. A stage starts with a
  // window. Backward, that of dy is followed by one of y, the tile of x as it is stored, and that tile activated.
  int weight_bytes = 0;
  int window_bytes = 0;
  int stage_bytes = 0;
  int pivots = 0;  // Their offset.
  int shared_bytes = 0;

  size_t scratch_bytes = 0;  // For the blocks' records.
};

}  // namespace berth::kernels::cuda
