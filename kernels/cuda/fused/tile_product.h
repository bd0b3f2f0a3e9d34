// What the forward and backward fused convolutions share: the walk over tiles, the product of a window with the
// weights, and the sums of each channel.
#pragma once

#include "kernels/cuda/fused/window.h"

namespace berth::kernels::cuda {

// The device memory that a launch is given besides its operands.
struct FusedMemory {
  float* records = nullptr;     // [channel_blocks][blocks][record_floats()]
  unsigned* tickets = nullptr;  // One for each channel block. They are zero before and after.
};

// A variant's numbers, as constants that device code can use.
template <bool kIsBackward, int kIndex, DType kOwnDtype>
struct Tiling {
  static constexpr FusedVariant variant() { return kIsBackward ? kBackwardVariants[kIndex] : kForwardVariants[kIndex]; }

  static constexpr bool kBackward = kIsBackward;
  static constexpr DType kDtype = kOwnDtype;
  static constexpr int kKernel = variant().kernel;
  static constexpr bool kDepthwise = variant().kind == FusedKind::kDepthwise;
  static constexpr bool kStem = variant().is_stem();
  static constexpr int kStemDepth = variant().stem_depth();
  static constexpr int kTaps = kStem ? kKernel : kKernel * kKernel;
  static constexpr int kStride = variant().stride;
  static constexpr bool kFolded = kKernel == 1;
  static constexpr int kPixelTiles = variant().pixel_tiles;
  static constexpr int kChannelTiles = variant().channel_tiles;
  static constexpr int kDyTiles = variant().dy_tiles;
  static constexpr int kProductWarps = kPixelWarps * variant().channel_warps;
  static constexpr int kBlockChannels = variant().block_channels();
  static constexpr int kMaxThreads = variant().threads(variant().max_groups);
  static constexpr int kResidentBlocks = variant().resident_blocks;
  static constexpr int kTileHeight = variant().tile_height();
  static constexpr int kWindowStride = variant().makes_data_gradient() ? 1 : kStride;
  static constexpr int kWindowHeight = variant().window_height();
  static constexpr int kWindowWidth = variant().window_width();
  using InputWindow = Window<kDtype, kWindowHeight, kWindowWidth, kWindowStride, kFolded>;

  // A product leaves each thread two adjacent columns of each channel tile. The weights are placed so that those of
  // kRunTiles tiles are adjacent channels, a run, which the thread stores at once.
  static constexpr int kRunTiles = kChannelTiles % 4 == 0 ? 4 : 2;
  static constexpr int kRun = 2 * kRunTiles;
  static constexpr int kRuns = kChannelTiles / kRunTiles;
  static constexpr int kRunStep = kRunTiles * kMmaCols;  // From one of a thread's runs to its next.

  // The column of the product that holds a channel of the block.
  static BERTH_DEVICE constexpr int column_of(int channel) {
    return channel / kRunStep * kRunStep + channel % kRun / 2 * kMmaCols + channel % kRunStep / kRun * 2 + channel % 2;
  }

  // With a stride of 2, the pixels of dx fall into four phases by whether their row and column are odd, and each tap
  // reaches one phase.
  static constexpr int kPhasesAlong = kStride / kWindowStride;
  static BERTH_DEVICE constexpr int phase_along(int tap) { return kPhasesAlong == 2 && tap != 1 ? 1 : 0; }
  // How far into the window a tap reads, along one axis.
  static BERTH_DEVICE constexpr int shift_along(int tap) {
    if (kPhasesAlong == 2) return tap == 0 ? 1 : 0;
    return kBackward ? kKernel - 1 - tap : tap;
  }
  static BERTH_DEVICE Corner window_corner(const Corner& tile) {
    return tile.scaled(kWindowStride, kPhasesAlong == 2 ? 0 : kKernel / 2);
  }
  // As pixel_at(), for a place in a tile of y. Backward, it is the pixel of x that has this phase there.
  static BERTH_DEVICE int result_pixel(const Frame& frame, const Corner& tile, int place, int phase = 0) {
    if (kFolded) return pixel_at<true>(frame, tile, 0, place);
    return pixel_at<false>(frame, tile.scaled(kPhasesAlong, 0), place / kTileWidth * kPhasesAlong + phase / 2,
                           place % kTileWidth * kPhasesAlong + phase % 2);
  }
  // Forward, the weights are [column][tap][depth]. Backward, they are [depth][tap][column].
  static BERTH_DEVICE int weight_row_bytes(int depth) {
    return padded_row_bytes(kTaps * (kBackward ? kBlockChannels : depth));
  }
};

// For each of a block's tiles, every thread calls fetch(tile, stage), then prepare(tile, stage) once its own copies
// have arrived, and then use(tile, stage) once all threads have prepared. `stage` is an offset in shared memory. At the
// end, all of shared memory is free.
template <class T, class Thread, class Fetch, class Prepare, class Use>
BERTH_DEVICE void for_tiles(const Thread& thread, const FusedGrid& grid, const Fetch& fetch, const Prepare& prepare,
                            const Use& use) {
  const auto corner_of = [&](unsigned tile) {
    if constexpr (T::kFolded) {
      return Corner{0, static_cast<int>(tile) * T::kTileHeight, 0};
    } else {
      const int image = static_cast<int>(tile / grid.tiles_in_image);
      const unsigned rest = tile - image * grid.tiles_in_image;
      const int row = static_cast<int>(rest / grid.tiles_across);
      return Corner{image, row * T::kTileHeight, (static_cast<int>(rest) - row * grid.tiles_across) * kTileWidth};
    }
  };
  static_assert(kStages == 2);
  int stage = grid.weight_bytes;
  Corner next = corner_of(thread.block());
  fetch(next, stage);
  BERTH_DEVICE_PRAGMA(unroll 1) for (int tile = thread.block(); tile < grid.tiles;) {
    const Corner current = next;
    const int other_stage = 2 * grid.weight_bytes + grid.stage_bytes - stage;
    thread.wait_for_copies();
    prepare(current, stage);
    // This also shows that every thread is done with the other stage.
    thread.barrier();
    tile += grid.blocks;
    if (tile < grid.tiles) {
      next = corner_of(tile);
      fetch(next, other_stage);
    }
    use(current, stage);
    stage = other_stage;
  }
  thread.barrier();
}

// The sum over the eight lanes of a warp that have the same channels as this one. All of the warp's threads call it.
template <class Thread>
BERTH_DEVICE float add_over_pixels(const Thread& thread, float own) {
  BERTH_DEVICE_UNROLL for (int mask = 4; mask < kWarpThreads; mask *= 2) own += thread.exchange(own, mask);
  return own;
}

// A thread of one of the warps that multiply windows with the weights.
template <class T, class Thread>
class ProductThread {
 public:
  using Sums = Lanes[2][T::kRuns];
  // A thread has results for kRows of the tile's pixels.
  static constexpr int kRows = 2 * T::kPixelTiles;

  // The first channel of one of this thread's runs, within the block.
  BERTH_DEVICE int channel(int run) const { return first_column_ + run * T::kRunStep + lane_ % 4 * T::kRun; }

  // Adds the threads' sums over the warp, and leaves them at the start of shared memory as [pixel warp][2][channel].
  BERTH_DEVICE void share(const Sums& sums) const {
    float* own = static_cast<float*>(thread_.shared(0)) + pixel_warp_ * 2 * T::kBlockChannels;
    BERTH_DEVICE_UNROLL for (int i = 0; i < 2 * T::kRuns * T::kRun; ++i) {
      const int kind = i / (T::kRuns * T::kRun);
      const int run = i / T::kRun % T::kRuns;
      const float sum = add_over_pixels(thread_, sums[kind][run].lane[i % T::kRun]);
      if (lane_ < 4) own[kind * T::kBlockChannels + channel(run) + i % T::kRun] = sum;
    }
  }

 protected:
  static constexpr int kChannelWarps = T::kProductWarps / kPixelWarps;

  BERTH_DEVICE explicit ProductThread(const Thread& thread)
      : thread_(thread),
        lane_(thread.index() % kWarpThreads),
        pixel_warp_(thread.index() / kWarpThreads / kChannelWarps),
        first_column_(thread.index() / kWarpThreads % kChannelWarps * T::kChannelTiles * kMmaCols) {}

  const Thread& thread_;
  int lane_;
  int pixel_warp_;
  int first_column_;
};

// One that multiplies on the tensor cores.
template <class T, class Thread>
class TileProduct : public ProductThread<T, Thread> {
  using Base = ProductThread<T, Thread>;

 public:
  using Base::kRows;

  BERTH_DEVICE TileProduct(const Thread& thread, int depth) : Base(thread), depth_(depth) {}

  BERTH_DEVICE int tile_pixel(int row) const { return pixel_warp_ * kRows * 8 + row * 8 + lane_ / 4; }

  BERTH_DEVICE Lanes result(int row, int run) const {
    Lanes values(0.0F);
    BERTH_DEVICE_UNROLL for (int i = 0; i < T::kRun; ++i) {
      values.lane[i] = totals_[row / 2][run * T::kRunTiles + i / 2][row % 2 * 2 + i % 2];
    }
    return values;
  }

  // Multiplies the window at that offset with the taps of one phase.
  BERTH_DEVICE void multiply(int window, int phase) {
    const int pixel_bytes = T::kStem ? kStemPixelBytes : padded_row_bytes(depth_);
    const int row_bytes = T::weight_row_bytes(depth_);
    int pixels[T::kPixelTiles];
    BERTH_DEVICE_UNROLL for (int m = 0; m < T::kPixelTiles; ++m) {
      const int pixel = (pixel_warp_ * T::kPixelTiles + m) * kMmaRows + lane_ % 16;
      const int place =
          pixel / kTileWidth * T::kWindowStride * T::kWindowWidth + pixel % kTileWidth * (T::kStem ? T::kStride : 1);
      pixels[m] = window + place * pixel_bytes + lane_ / 16 * kVectorBytes;
      BERTH_DEVICE_UNROLL for (auto& tile : totals_[m]) tile[0] = tile[1] = tile[2] = tile[3] = 0;
    }
    // Each load of weights brings two channel tiles.
    const int weights = T::kBackward
                            ? lane_ % 16 * row_bytes + 2 * first_column_ + lane_ / 16 * kVectorBytes
                            : (first_column_ + lane_ / 16 * 8 + lane_ % 8) * row_bytes + lane_ / 8 % 2 * kVectorBytes;
    const auto step = [&](int k, int tap) {
      const int shift = T::kStem
                            ? tap * T::kWindowWidth
                            : T::InputWindow::place(T::shift_along(tap / T::kKernel), T::shift_along(tap % T::kKernel));
      uint32_t a[T::kPixelTiles][4];
      BERTH_DEVICE_UNROLL for (int m = 0; m < T::kPixelTiles; ++m) {
        thread_.template load_matrices<false>(a[m], pixels[m] + shift * pixel_bytes + 2 * k);
      }
      BERTH_DEVICE_UNROLL for (int n = 0; n < T::kChannelTiles; n += 2) {
        uint32_t b[4];
        thread_.template load_matrices<T::kBackward>(
            b, weights + (T::kBackward ? k * row_bytes + 2 * (tap * T::kBlockChannels + n * kMmaCols)
                                       : n * kMmaCols * row_bytes + 2 * (tap * depth_ + k)));
        BERTH_DEVICE_UNROLL for (int m = 0; m < T::kPixelTiles; ++m) {
          thread_.template multiply_add<T::kDtype>(totals_[m][n], a[m], b[0], b[1]);
          thread_.template multiply_add<T::kDtype>(totals_[m][n + 1], a[m], b[2], b[3]);
        }
      }
    };
    if constexpr (T::kTaps == 1) {
      BERTH_DEVICE_PRAGMA(unroll 2) for (int k = 0; k < depth_; k += kMmaDepth) step(k, 0);
    } else {
      BERTH_DEVICE_PRAGMA(unroll 1) for (int k = 0; k < depth_; k += kMmaDepth) {
        BERTH_DEVICE_UNROLL for (int tap = 0; tap < T::kTaps; ++tap) {
          if (T::phase_along(tap / T::kKernel) * 2 + T::phase_along(tap % T::kKernel) == phase) step(k, tap);
        }
      }
    }
  }

 private:
  using Base::first_column_;
  using Base::lane_;
  using Base::pixel_warp_;
  using Base::thread_;

  int depth_;
  float totals_[T::kPixelTiles][T::kChannelTiles][4];
};

// Adds what ProductThread::share() left over the warps and then over the blocks, in an order that does not depend on
// timing. The block that ends last calls `reduction.finish(channel, sums)`. All threads of all blocks call this.
//
// `Blocks` says how sums of different blocks combine: `to_record(channel in the block, sums)` turns a block's sums into
// its record, and `from_record(origin(channel), pixels, sums)` turns a record into terms that can be added.
template <class T, class Thread, class Blocks, class Reduction>
BERTH_DEVICE void finish_sums(const Thread& thread, const FusedGrid& grid, const FusedMemory& memory, int block_pixels,
                              const Blocks& blocks, const Reduction& reduction) {
  constexpr int kChannels = T::kBlockChannels;
  constexpr int kRecord = record_floats(kChannels);
  auto* room = static_cast<float*>(thread.shared(0));
  float* records = memory.records + thread.channel_block() * grid.blocks * kRecord;
  const auto add_rows = [&](int rows, float(&sums)[2]) {
    sums[0] = sums[1] = 0;
    for (int row = 0; row < rows; ++row) {
      sums[0] += room[row * 2 * kChannels + thread.index()];
      sums[1] += room[(row * 2 + 1) * kChannels + thread.index()];
    }
  };

  float sums[2];
  thread.barrier();
  if (thread.index() < kChannels) {
    add_rows(kPixelWarps, sums);
    blocks.to_record(thread.index(), sums);
    float* own = records + thread.block() * kRecord;
    own[thread.index()] = sums[0];
    own[kChannels + thread.index()] = sums[1];
    if (thread.index() == 0) own[2 * kChannels] = static_cast<float>(block_pixels);
  }
  if (!thread.is_last_block(memory.tickets + thread.channel_block(), grid.blocks)) return;

  // A team has a thread for every four channels, and takes every so many blocks.
  const int first_channel = thread.channel_block() * kChannels;
  const int teams = thread.threads() / (kChannels / 4);
  const int team = thread.index() / (kChannels / 4);
  const int channel = thread.index() % (kChannels / 4) * 4;
  if (team < teams && first_channel + channel < reduction.cols) {
    float origins[4];
    float totals[4][2] = {};
    BERTH_DEVICE_UNROLL for (int i = 0; i < 4; ++i) origins[i] = blocks.origin(first_channel + channel + i);
    BERTH_DEVICE_PRAGMA(unroll 4) for (int block = team; block < grid.blocks; block += teams) {
      const float* record = records + block * kRecord;
      const Lanes first = load_floats<4>(record + channel);
      const Lanes second = load_floats<4>(record + kChannels + channel);
      const float pixels = record[2 * kChannels];
      BERTH_DEVICE_UNROLL for (int i = 0; i < 4; ++i) {
        float terms[2] = {first.lane[i], second.lane[i]};
        blocks.from_record(origins[i], pixels, terms);
        totals[i][0] += terms[0];
        totals[i][1] += terms[1];
      }
    }
    BERTH_DEVICE_UNROLL for (int i = 0; i < 8; ++i) {
      room[(team * 2 + i / 4) * kChannels + channel + i % 4] = totals[i % 4][i / 4];
    }
  }
  thread.barrier();
  if (thread.index() < kChannels && first_channel + thread.index() < reduction.cols) {
    add_rows(teams, sums);
    reduction.finish(first_channel + thread.index(), sums);
  }
}

}  // namespace berth::kernels::cuda
