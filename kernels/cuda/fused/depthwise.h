// What the fused kernels do differently for a depthwise layer, whose products are too few for the tensor cores. A block
// has some of the layer's channels, and its windows hold only those.
#pragma once

#include "kernels/cuda/fused/tile_product.h"

namespace berth::kernels::cuda {

// Which of a warp's eight adjacent pixels a lane takes. Neighbouring lanes are four pixels apart, so that their loads
// from shared memory use different banks.
BERTH_DEVICE int pixel_of_lane(int lane) { return lane / 4 % 2 * 4 + lane / 8; }

// Leaves the block's weights at the start of shared memory, as float[tap][channel].
template <class T, class Thread>
BERTH_DEVICE void fetch_depthwise_weights(const Thread& thread, Buffer weights, int channels) {
  const int first = thread.channel_block() * T::kBlockChannels * T::kTaps;
  for (int i = thread.index(); i < T::kBlockChannels * T::kTaps; i += thread.threads()) {
    const uint32_t bits = first + i < channels * T::kTaps ? static_cast<const uint16_t*>(weights.data)[first + i] : 0;
    static_cast<float*>(thread.shared(0))[i % T::kTaps * T::kBlockChannels + i / T::kTaps] =
        Stored<T::kDtype>{{bits}}[0];
  }
}

// As TileProduct. A thread has one run of channels, for pixels that lie below one another and so share their loads.
template <class T, class Thread>
class DepthwiseProduct : public ProductThread<T, Thread> {
  using Base = ProductThread<T, Thread>;

 public:
  using Base::kRows;
  static_assert(T::kRuns == 1);

  BERTH_DEVICE DepthwiseProduct(const Thread& thread, int /*depth*/) : Base(thread) {
    const int column = this->pixel_warp_ * 8 + pixel_of_lane(this->lane_);
    top_ = column / kTileWidth * kRows;
    left_ = column % kTileWidth;
  }

  BERTH_DEVICE int tile_pixel(int row) const { return (top_ + row) * kTileWidth + left_; }
  BERTH_DEVICE Lanes result(int row, int /*run*/) const { return totals_[row]; }

  BERTH_DEVICE void multiply(int window, int phase) {
    constexpr int kPixelBytes = padded_row_bytes(T::kBlockChannels);
    const Thread& thread = this->thread_;
    const auto* weights = static_cast<const float*>(thread.shared(0)) + this->channel(0);
    const int first = window + (top_ * T::kWindowStride * T::kWindowWidth + left_) * kPixelBytes + 2 * this->channel(0);
    BERTH_DEVICE_UNROLL for (Lanes& total : totals_) total = Lanes(0.0F);
    BERTH_DEVICE_UNROLL for (int tap_x = 0; tap_x < T::kKernel; ++tap_x) {
      if (T::phase_along(tap_x) != phase % 2) continue;
      Lanes column[T::kKernel];
      BERTH_DEVICE_UNROLL for (int tap_y = 0; tap_y < T::kKernel; ++tap_y) {
        column[tap_y] = load_floats<T::kRun>(weights + (tap_y * T::kKernel + tap_x) * T::kBlockChannels);
      }
      BERTH_DEVICE_UNROLL for (int line = 0; line < kLines; ++line) {
        const int at = first + T::InputWindow::place(line, T::shift_along(tap_x)) * kPixelBytes;
        const Lanes values = load_values<T::kDtype, T::kRun>(thread.shared(at)).lanes();
        BERTH_DEVICE_UNROLL for (int i = 0; i < kRows * T::kKernel; ++i) {
          const int row = i / T::kKernel;
          const int tap_y = i % T::kKernel;
          if (T::phase_along(tap_y) != phase / 2 || row * T::kWindowStride + T::shift_along(tap_y) != line) continue;
          totals_[row] = totals_[row] + column[tap_y] * values;
        }
      }
    }
  }

 private:
  // The lines of the window that a thread's pixels reach.
  static constexpr int kLines = T::kWindowHeight - (T::kTileHeight - kRows) * T::kWindowStride;

  int top_;
  int left_;
  Lanes totals_[kRows];
};

template <class T, class Thread>
using ProductOf = std::conditional_t<T::kDepthwise, DepthwiseProduct<T, Thread>, TileProduct<T, Thread>>;

}  // namespace berth::kernels::cuda
