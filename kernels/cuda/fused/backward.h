// One thread of FusedConvBackward. All threads of a block fetch and transform its tiles. The first warps then make dx
// from them, and the others the block's part of the weight gradient.
#pragma once

#include "kernels/cuda/fused/depthwise.h"
#include "kernels/cuda/fused/stem.h"

namespace berth::kernels::cuda {

// The blocks' sums are simply added.
struct BlockSums {
  static BERTH_DEVICE void to_record(int /*channel*/, float (&/*sums*/)[2]) {}
  static BERTH_DEVICE float origin(int /*channel*/) { return 0; }
  static BERTH_DEVICE void from_record(float /*origin*/, float /*count*/, float (&/*sums*/)[2]) {}
};

template <class T, class Thread>
class BackwardThread {
 public:
  BERTH_DEVICE BackwardThread(const FusedConvBackward& kernel, const FusedGrid& grid, const Thread& thread)
      : kernel_(kernel),
        grid_(grid),
        thread_(thread),
        first_channel_(thread.channel_block() * T::kBlockChannels),
        dy_window_(thread, grid.depth),
        x_window_(thread, T::kBlockChannels),
        own_x_(kernel.x, first_channel_ + x_window_.channel()) {}

  BERTH_DEVICE void run(const FusedMemory& memory) const {
    if constexpr (T::kDepthwise) {
      fetch_depthwise_weights<T>(thread_, kernel_.weights, kernel_.shape.out_channels);
    } else {
      fetch_weights();
    }
    if (thread_.index() < T::kProductWarps * kWarpThreads) {
      make_data_gradient();
    } else if constexpr (T::kDepthwise) {
      sum_depthwise_weight_gradient();
    } else {
      sum_weight_gradient();
    }
    if (kernel_.finishes_input_norm()) finish_sums<T>(thread_, grid_, memory, 0, BlockSums(), kernel_.input_norm);
  }

 private:
  using Product = ProductOf<T, Thread>;
  using XWindow = Window<T::kDtype, T::kTileHeight * T::kStride, kTileWidth * T::kStride, T::kStride, T::kFolded>;
  static constexpr int kXPixelBytes = padded_row_bytes(T::kBlockChannels);

  BERTH_DEVICE int y_in(int stage) const { return stage + grid_.window_bytes; }
  BERTH_DEVICE int stored_x_in(int stage) const { return stage + 2 * grid_.window_bytes; }
  BERTH_DEVICE int activated_x_in(int stage) const { return stored_x_in(stage) + XWindow::kPixels * kXPixelBytes; }

  // The offset in the tile of x of the pixel that has this phase, at a place in the tile of y.
  static BERTH_DEVICE int x_offset(int place, int phase_y, int phase_x) {
    if (T::kStride == 1) return place * kXPixelBytes;
    const int row = place / kTileWidth * T::kStride + phase_y;
    return (XWindow::place(row, phase_x) + place % kTileWidth) * kXPixelBytes;
  }

  // Two channels at a time, since column_of() keeps no more than that together.
  BERTH_DEVICE void fetch_weights() const {
    constexpr int kPairs = T::kBlockChannels / 2;
    const ConvShape& shape = kernel_.shape;
    const auto* weights = static_cast<const uint16_t*>(kernel_.weights.data);
    const int channel = thread_.index() % kPairs * 2;
    const int step = thread_.threads() / kPairs;
    if (thread_.index() / kPairs >= step) return;
    for (int row = thread_.index() / kPairs; row < grid_.depth * T::kTaps; row += step) {
      const int to = row / T::kTaps * T::weight_row_bytes(grid_.depth) +
                     2 * (row % T::kTaps * T::kBlockChannels + T::column_of(channel));
      if (row < shape.out_channels * T::kTaps && first_channel_ + channel < shape.in_channels) {
        thread_.template copy<4>(to, weights + row * shape.in_channels + first_channel_ + channel);
      } else {
        *static_cast<uint32_t*>(thread_.shared(to)) = 0;
      }
    }
  }

  // kCount is as in Window::differentiate().
  template <int kCount, class Use>
  BERTH_DEVICE void for_prepared_tiles(const Use& use) const {
    const int dy_channel = (T::kDepthwise ? first_channel_ : 0) + dy_window_.channel();
    const int own_dy = dy_channel < kernel_.shape.out_channels ? dy_channel : -1;
    const NormGradientOperands& output = kernel_.output;
    for_tiles<T>(
        thread_, grid_,
        [&](const Corner& tile, int stage) {
          dy_window_.fetch(thread_, output.dy, own_dy, grid_.y, T::window_corner(tile), stage);
          if (kernel_.normalizes_output()) {
            dy_window_.fetch(thread_, output.x, own_dy, grid_.y, T::window_corner(tile), y_in(stage));
          }
          x_window_.fetch(thread_, kernel_.x.parts[own_x_.part].values, own_x_.channel, grid_.x,
                          tile.scaled(T::kStride, 0), stored_x_in(stage));
        },
        [&](const Corner& tile, int stage) {
          dy_window_.template differentiate<kCount>(thread_, output, own_dy, grid_.y, T::window_corner(tile), stage,
                                                    y_in(stage));
          x_window_.normalize(thread_, kernel_.x.parts[own_x_.part], own_x_.channel, grid_.x,
                              tile.scaled(T::kStride, 0), stored_x_in(stage), activated_x_in(stage));
        },
        use);
  }

  BERTH_DEVICE void store_run(const Product& product, const Corner& tile, int stage, int phase, int run,
                              typename Product::Sums& sums) const {
    const int channel = first_channel_ + product.channel(run);
    if (channel >= kernel_.shape.in_channels) return;
    const InputPart& input = kernel_.x.parts[0];
    NormRegisters operands{};
    if (kernel_.finishes_input_norm()) operands.load<T::kRun>(input.norm, channel);
    BERTH_DEVICE_UNROLL for (int row = 0; row < Product::kRows; ++row) {
      const int place = product.tile_pixel(row);
      const int pixel = T::result_pixel(grid_.x, tile, place, phase);
      if (pixel < 0) continue;
      uint16_t* to = address_of(kernel_.dx, pixel, channel);
      Lanes gradient = product.result(row, run);
      if (kernel_.accumulate_dx) gradient = gradient + load_values<T::kDtype, T::kRun>(to).lanes();
      if (!kernel_.finishes_input_norm()) {
        store_values<T::kRun>(to, Stored<T::kDtype>::from(gradient));
        continue;
      }
      const int x = stored_x_in(stage) + x_offset(place, phase / 2, phase % 2) + 2 * product.channel(run);
      operands.inputs[0] = load_values<T::kDtype, T::kRun>(thread_.shared(x)).lanes();
      operands.inputs[1] = gradient;
      const NormElement<Lanes, NormRegisters> element(operands);
      const auto stored = Stored<T::kDtype>::from(element.through(input.activation));
      store_values<T::kRun>(to, stored);
      sums[0][run] = sums[0][run] + stored.lanes();
      sums[1][run] = sums[1][run] + stored.lanes() * element.centered;
    }
  }

  BERTH_DEVICE void make_data_gradient() const {
    Product product(thread_, grid_.depth);
    typename Product::Sums sums = {};
    for_prepared_tiles<Lanes::kWidth>([&](const Corner& tile, int stage) {
      BERTH_DEVICE_UNROLL for (int phase = 0; phase < T::kStride * T::kStride; ++phase) {
        product.multiply(stage, phase);
        BERTH_DEVICE_UNROLL for (int run = 0; run < T::kRuns; ++run) store_run(product, tile, stage, phase, run, sums);
      }
    });
    if (kernel_.finishes_input_norm()) product.share(sums);
  }

  // The product has a row for each of a group's channels of dy and a column for each of the block's channels of x, and
  // sums over pixels.
  BERTH_DEVICE void sum_weight_gradient() const {
    constexpr int kGroupChannels = T::kDyTiles * kMmaRows;
    constexpr int kXTiles = T::kBlockChannels / kMmaCols;
    const int lane = thread_.index() % kWarpThreads;
    const int warp = thread_.index() / kWarpThreads - T::kProductWarps;
    const int tap_y = warp % T::kKernel;
    // The last group moves back to end with the window's channels, and stores only those that are its own.
    const int first_own = warp / T::kKernel * kGroupChannels;
    const int first_dy = first_own + kGroupChannels > grid_.depth ? grid_.depth - kGroupChannels : first_own;
    const int dy_pixel_bytes = padded_row_bytes(grid_.depth);
    float totals[T::kKernel][T::kDyTiles][kXTiles][4] = {};

    // The totals stay in registers throughout, and may leave few for anything else.
    constexpr bool kIsTight = sizeof totals / sizeof(float) > 64 || T::kMaxThreads > 384;
    for_prepared_tiles<kIsTight ? 4 : Lanes::kWidth>([&](const Corner& /*tile*/, int stage) {
      BERTH_DEVICE_PRAGMA(unroll 1) for (int k = 0; k < T::kTileHeight * kTileWidth; k += kMmaDepth) {
        const int place = k + lane / 16 * 8 + lane % 8;
        const int dy =
            stage + 2 * first_dy + lane / 8 % 2 * kVectorBytes +
            ((place / kTileWidth + T::shift_along(tap_y)) * T::kWindowWidth + place % kTileWidth) * dy_pixel_bytes;
        uint32_t b[kXTiles / 2][4];
        BERTH_DEVICE_UNROLL for (int tap_x = 0; tap_x < T::kKernel; ++tap_x) {
          if (tap_x == 0 || T::kStride == 2) {
            const int x = activated_x_in(stage) + lane / 16 * kVectorBytes +
                          x_offset(k + lane % 16, T::phase_along(tap_y), T::phase_along(tap_x));
            BERTH_DEVICE_UNROLL for (int n = 0; n < kXTiles / 2; ++n) {
              thread_.template load_matrices<true>(b[n], x + n * 2 * kVectorBytes);
            }
          }
          BERTH_DEVICE_UNROLL for (int m = 0; m < T::kDyTiles; ++m) {
            uint32_t a[4];
            thread_.template load_matrices<true>(a, dy + T::shift_along(tap_x) * dy_pixel_bytes + m * 2 * kMmaRows);
            BERTH_DEVICE_UNROLL for (int n = 0; n < kXTiles; ++n) {
              thread_.template multiply_add<T::kDtype>(totals[tap_x][m][n], a, b[n / 2][n % 2 * 2],
                                                       b[n / 2][n % 2 * 2 + 1]);
            }
          }
        }
      }
    });

    const ConvShape& shape = kernel_.shape;
    float* part = kernel_.weight_parts + int64_t{thread_.block()} * (shape.out_channels * T::kTaps * shape.in_channels);
    BERTH_DEVICE_UNROLL for (int i = 0; i < T::kKernel * T::kDyTiles * 2; ++i) {
      const int tap_x = i / (T::kDyTiles * 2);
      const int m = i / 2 % T::kDyTiles;
      const int dy_channel = first_dy + m * kMmaRows + i % 2 * 8 + lane / 4;
      if (dy_channel < first_own || dy_channel >= shape.out_channels) continue;
      float* row = part + (dy_channel * T::kTaps + tap_y * T::kKernel + tap_x) * shape.in_channels;
      BERTH_DEVICE_UNROLL for (int n = 0; n < kXTiles; ++n) {
        const int x_channel = first_channel_ + n * kMmaCols + lane % 4 * 2;
        if (x_channel >= shape.in_channels) continue;
        *reinterpret_cast<float2*>(row + x_channel) =
            float2{totals[tap_x][m][n][i % 2 * 2], totals[tap_x][m][n][i % 2 * 2 + 1]};
      }
    }
  }

  // Four lanes hold a group's channels of one pixel, and a warp takes eight pixels at a time.
  BERTH_DEVICE void sum_depthwise_weight_gradient() const {
    constexpr int kCount = T::kDyTiles * kMmaRows / 4;
    const int lane = thread_.index() % kWarpThreads;
    const int warp = thread_.index() / kWarpThreads - T::kProductWarps;
    const int tap_y = warp % T::kKernel;
    const int channel = (warp / T::kKernel * 4 + lane % 4) * kCount;
    const auto values_at = [&](int offset) {
      return load_values<T::kDtype, kCount>(thread_.shared(offset + 2 * channel)).lanes();
    };
    Lanes totals[T::kKernel] = {};
    for_prepared_tiles<4>([&](const Corner& /*tile*/, int stage) {
      BERTH_DEVICE_PRAGMA(unroll 2) for (int first = 0; first < T::kTileHeight * kTileWidth; first += 8) {
        const int place = first + pixel_of_lane(lane);
        const int dy = (place / kTileWidth + T::shift_along(tap_y)) * T::kWindowWidth + place % kTileWidth;
        BERTH_DEVICE_UNROLL for (int tap_x = 0; tap_x < T::kKernel; ++tap_x) {
          const int x = x_offset(place, T::phase_along(tap_y), T::phase_along(tap_x));
          totals[tap_x] = totals[tap_x] + values_at(activated_x_in(stage) + x) *
                                              values_at(stage + (dy + T::shift_along(tap_x)) * kXPixelBytes);
        }
      }
    });

    const int channels = kernel_.shape.out_channels;
    float* part = kernel_.weight_parts + int64_t{thread_.block()} * (channels * T::kTaps);
    BERTH_DEVICE_UNROLL for (int i = 0; i < T::kKernel * kCount; ++i) {
      const int own = first_channel_ + channel + i % kCount;
      const float sum = add_over_pixels(thread_, totals[i / kCount].lane[i % kCount]);
      if (lane < 4 && own < channels) part[own * T::kTaps + tap_y * T::kKernel + i / kCount] = sum;
    }
  }

  const FusedConvBackward& kernel_;
  const FusedGrid& grid_;
  const Thread& thread_;
  int first_channel_;
  typename T::InputWindow dy_window_;
  XWindow x_window_;
  PartChannel own_x_;
};

template <class T, class Thread>
BERTH_DEVICE void fused_body(const FusedConvBackward& kernel, const FusedGrid& grid, const FusedMemory& memory,
                             const Thread& thread) {
  std::conditional_t<T::kStem, StemBackwardThread<T, Thread>, BackwardThread<T, Thread>>(kernel, grid, thread)
      .run(memory);
}

}  // namespace berth::kernels::cuda
