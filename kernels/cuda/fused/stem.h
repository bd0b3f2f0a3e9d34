// What the fused kernels do differently for a stem, which halves an RGB image.
//
// Shared memory holds the image with four values to a pixel, so neighbouring results' windows start 16 bytes apart, as
// the rows of a matrix may. A whole row of the kernel is then one tap, whose depth is that row's values. The weights
// are zero for each fourth value, and beyond the row's end.
#pragma once

#include "kernels/cuda/fused/tile_product.h"

namespace berth::kernels::cuda {

// One thread's share of a window of the image. Its pixels are not aligned for an asynchronous copy, so they wait in
// registers from fetch() to store().
template <class T, class Thread>
class ImageWindow {
 public:
  BERTH_DEVICE ImageWindow(const ConvInput& x, const FusedGrid& grid, const Thread& thread)
      : x_(x), grid_(grid), thread_(thread) {}

  BERTH_DEVICE void fetch(const Corner& tile) {
    const void* image = x_.parts[0].values.buffer.data;
    x_.has_bytes() ? fetch_from(static_cast<const uint8_t*>(image), T::window_corner(tile))
                   : fetch_from(static_cast<const uint16_t*>(image), T::window_corner(tile));
  }

  BERTH_DEVICE void store(int window) const {
    const auto scaled = [&](uint32_t byte) { return static_cast<float>(byte) * x_.byte_scale + x_.byte_shift; };
    BERTH_DEVICE_UNROLL for (int i = 0; i < kOwnPixels; ++i) {
      if (index(i) >= kPixels) continue;
      const uint32_t(&colours)[kStemColours] = fetched_[i];
      uint2 pixel{colours[0] | colours[1] << 16, colours[2]};
      if (x_.has_bytes()) {
        pixel = {narrow_pair<T::kDtype>(scaled(colours[0]), scaled(colours[1])),
                 narrow_pair<T::kDtype>(scaled(colours[2]), 0)};
      }
      *static_cast<uint2*>(thread_.shared(window + index(i) * kStemPixelBytes)) =
          colours[0] == kOutside ? uint2{0, 0} : pixel;
    }
  }

 private:
  static constexpr int kPixels = T::kWindowHeight * T::kWindowWidth;
  static constexpr int kOwnPixels = (kPixels + T::kMaxThreads - 1) / T::kMaxThreads;
  static constexpr uint32_t kOutside = 1 << 16;

  BERTH_DEVICE int index(int own) const { return thread_.index() + own * T::kMaxThreads; }

  template <class Value>
  BERTH_DEVICE void fetch_from(const Value* image, const Corner& corner) {
    BERTH_DEVICE_UNROLL for (int i = 0; i < kOwnPixels; ++i) {
      const int at = index(i);
      const int pixel =
          at < kPixels ? pixel_at<false>(grid_.x, corner, at / T::kWindowWidth, at % T::kWindowWidth) : -1;
      BERTH_DEVICE_UNROLL for (int colour = 0; colour < kStemColours; ++colour) {
        fetched_[i][colour] = pixel >= 0 ? image[int64_t{pixel} * kStemColours + colour] : kOutside;
      }
    }
  }

  const ConvInput& x_;
  const FusedGrid& grid_;
  const Thread& thread_;
  uint32_t fetched_[kOwnPixels][kStemColours] = {};
};

// As ForwardInput.
template <class T, class Thread>
class StemInput {
 public:
  BERTH_DEVICE StemInput(const FusedConvForward& kernel, const FusedGrid& grid, const Thread& thread)
      : kernel_(kernel), thread_(thread), window_(kernel.x, grid, thread) {}

  BERTH_DEVICE void fetch_weights() const {
    constexpr int kRowPixels = T::kStemDepth / 4;
    constexpr int kFilterPixels = T::kKernel * kRowPixels;
    BERTH_DEVICE_PRAGMA(unroll 4)
    for (int i = thread_.index(); i < T::kBlockChannels * kFilterPixels; i += T::kMaxThreads) {
      const int channel = thread_.channel_block() * T::kBlockChannels + i / kFilterPixels;
      uint2 pixel{0, 0};
      if (channel < kernel_.shape.out_channels && i % kRowPixels < T::kKernel) {
        const int tap = (channel * T::kKernel + i % kFilterPixels / kRowPixels) * T::kKernel + i % kRowPixels;
        const uint16_t* colours = static_cast<const uint16_t*>(kernel_.weights.data) + tap * kStemColours;
        pixel = {colours[0] | uint32_t{colours[1]} << 16, colours[2]};
      }
      const int row = T::column_of(i / kFilterPixels) * T::weight_row_bytes(T::kStemDepth);
      *static_cast<uint2*>(thread_.shared(row + i % kFilterPixels * kStemPixelBytes)) = pixel;
    }
  }

  BERTH_DEVICE void fetch(const Corner& tile, int /*stage*/) { window_.fetch(tile); }
  BERTH_DEVICE void prepare(const Corner& /*tile*/, int stage) const { window_.store(stage); }

 private:
  const FusedConvForward& kernel_;
  const Thread& thread_;
  ImageWindow<T, Thread> window_;
};

// One thread of a stem's FusedConvBackward, which makes the weight gradient alone. A stage holds the tile of dy, that
// of y and the image's window. A warp sums one row of the kernel, over its group's share of each tile's pixels.
template <class T, class Thread>
class StemBackwardThread {
 public:
  BERTH_DEVICE StemBackwardThread(const FusedConvBackward& kernel, const FusedGrid& grid, const Thread& thread)
      : kernel_(kernel),
        grid_(grid),
        thread_(thread),
        first_channel_(thread.channel_block() * T::kBlockChannels),
        lane_(thread.index() % kWarpThreads),
        tap_y_(thread.index() / kWarpThreads % T::kKernel),
        group_(thread.index() / kWarpThreads / T::kKernel) {}

  BERTH_DEVICE void run(const FusedMemory& /*memory*/) {
    const Window<T::kDtype, T::kTileHeight, kTileWidth, 1, false> dy(thread_, T::kBlockChannels);
    ImageWindow<T, Thread> image(kernel_.x, grid_, thread_);
    const int channel = first_channel_ + dy.channel();
    const int own = channel < kernel_.shape.out_channels ? channel : -1;
    const NormGradientOperands& output = kernel_.output;
    for_tiles<T>(
        thread_, grid_,
        [&](const Corner& tile, int stage) {
          dy.fetch(thread_, output.dy, own, grid_.y, tile, stage);
          if (kernel_.normalizes_output()) dy.fetch(thread_, output.x, own, grid_.y, tile, stage + grid_.window_bytes);
          image.fetch(tile);
        },
        [&](const Corner& tile, int stage) {
          image.store(stage + 2 * grid_.window_bytes);
          dy.template differentiate<4>(thread_, output, own, grid_.y, tile, stage, stage + grid_.window_bytes);
        },
        [&](const Corner& /*tile*/, int stage) { add_tile(stage); });
    write_part();
  }

 private:
  static constexpr int kGroups = T::kMaxThreads / kWarpThreads / T::kKernel;
  static constexpr int kXTiles = T::kStemDepth / kMmaCols;

  BERTH_DEVICE void add_tile(int stage) {
    BERTH_DEVICE_PRAGMA(unroll 1)
    for (int k = group_ * kMmaDepth; k < T::kTileHeight * kTileWidth; k += kGroups * kMmaDepth) {
      const int pixel = k + lane_ % 16;
      const int place = (pixel / kTileWidth * T::kStride + tap_y_) * T::kWindowWidth + pixel % kTileWidth * T::kStride;
      const int x = stage + 2 * grid_.window_bytes + place * kStemPixelBytes + lane_ / 16 * kVectorBytes;
      const int dy =
          stage + (k + lane_ / 16 * 8 + lane_ % 8) * padded_row_bytes(T::kBlockChannels) + lane_ / 8 % 2 * kVectorBytes;
      uint32_t b[kXTiles / 2][4];
      BERTH_DEVICE_UNROLL for (int n = 0; n < kXTiles / 2; ++n) {
        thread_.template load_matrices<true>(b[n], x + n * 2 * kVectorBytes);
      }
      BERTH_DEVICE_UNROLL for (int m = 0; m < T::kDyTiles; ++m) {
        uint32_t a[4];
        thread_.template load_matrices<true>(a, dy + m * 2 * kMmaRows);
        BERTH_DEVICE_UNROLL for (int n = 0; n < kXTiles; ++n) {
          thread_.template multiply_add<T::kDtype>(totals_[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  // The groups' sums meet in shared memory, as float[group][channel][row of the kernel][depth].
  BERTH_DEVICE void write_part() const {
    constexpr int kGroupFloats = T::kBlockChannels * T::kKernel * T::kStemDepth;
    constexpr int kRowWeights = T::kKernel * kStemColours;
    constexpr int kFilterWeights = T::kKernel * kRowWeights;
    auto* room = static_cast<float*>(thread_.shared(0));
    BERTH_DEVICE_UNROLL for (int i = 0; i < T::kDyTiles * kXTiles * 4; ++i) {
      const int m = i / (kXTiles * 4);
      const int n = i / 4 % kXTiles;
      const int channel = m * kMmaRows + i % 4 / 2 * 8 + lane_ / 4;
      const int column = n * kMmaCols + lane_ % 4 * 2 + i % 2;
      room[group_ * kGroupFloats + (channel * T::kKernel + tap_y_) * T::kStemDepth + column] = totals_[m][n][i % 4];
    }
    thread_.barrier();

    const int weights = kernel_.shape.out_channels * kFilterWeights;
    float* part = kernel_.weight_parts + int64_t{thread_.block()} * weights;
    for (int i = thread_.index(); i < T::kBlockChannels * kFilterWeights; i += T::kMaxThreads) {
      const int weight = first_channel_ * kFilterWeights + i;
      if (weight >= weights) break;
      const int at = i / kRowWeights * T::kStemDepth + i % kRowWeights / kStemColours * 4 + i % kStemColours;
      float sum = 0;
      BERTH_DEVICE_UNROLL for (int group = 0; group < kGroups; ++group) sum += room[group * kGroupFloats + at];
      part[weight] = sum;
    }
  }

  const FusedConvBackward& kernel_;
  const FusedGrid& grid_;
  const Thread& thread_;
  int first_channel_;
  int lane_;
  int tap_y_;
  int group_;
  float totals_[T::kDyTiles][kXTiles][4] = {};
};

}  // namespace berth::kernels::cuda
