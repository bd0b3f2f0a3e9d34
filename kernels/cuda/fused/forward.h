// One thread of FusedConvForward.
#pragma once

#include "kernels/cuda/fused/depthwise.h"
#include "kernels/cuda/fused/stem.h"

namespace berth::kernels::cuda {

// A block sums distances from its own first pixel, which keeps the variance accurate when the mean is large. Its record
// is its mean and the squared distances from that. The last block moves those to the pivot that NormFromBatch expects.
struct BlockMoments {
  const NormFromBatch& statistics;
  const float* pivots;
  int pixels;

  BERTH_DEVICE void to_record(int channel, float (&sums)[2]) const {
    const float offset = sums[0] / static_cast<float>(pixels);
    sums[1] -= offset * sums[0];
    sums[0] = pivots[channel] + offset;
  }
  BERTH_DEVICE float origin(int channel) const { return load<float>(statistics.x, statistics.pivot_row(), channel); }
  static BERTH_DEVICE void from_record(float origin, float count, float (&sums)[2]) {
    const float distance = sums[0] - origin;
    sums[0] = count * distance;
    sums[1] += sums[0] * distance;
  }
};

// A thread's share of bringing the weights and the windows into shared memory. fetch() and prepare() are for_tiles()'s.
template <class T, class Thread>
class ForwardInput {
 public:
  BERTH_DEVICE ForwardInput(const FusedConvForward& kernel, const FusedGrid& grid, const Thread& thread)
      : kernel_(kernel),
        grid_(grid),
        thread_(thread),
        window_(thread, grid.depth),
        own_(kernel.x, (T::kDepthwise ? thread.channel_block() * T::kBlockChannels : 0) + window_.channel()) {}

  BERTH_DEVICE void fetch_weights() const {
    const ConvShape& shape = kernel_.shape;
    if constexpr (T::kDepthwise) {
      fetch_depthwise_weights<T>(thread_, kernel_.weights, shape.out_channels);
    } else {
      const auto* weights = static_cast<const uint16_t*>(kernel_.weights.data) + window_.channel();
      window_.for_own_rows(T::kBlockChannels * T::kTaps, [&](int row) {
        const int channel = thread_.channel_block() * T::kBlockChannels + row / T::kTaps;
        const int tap = row % T::kTaps;
        const int to = T::column_of(row / T::kTaps) * T::weight_row_bytes(grid_.depth) +
                       2 * (tap * grid_.depth + window_.channel());
        if (channel < shape.out_channels && window_.channel() < shape.in_channels) {
          thread_.template copy<kVectorBytes>(to, weights + (channel * T::kTaps + tap) * shape.in_channels);
        } else {
          store_values(thread_.shared(to), Stored<T::kDtype>{});
        }
      });
    }
  }

  BERTH_DEVICE void fetch(const Corner& tile, int stage) const {
    window_.fetch(thread_, kernel_.x.parts[own_.part].values, own_.channel, grid_.x, T::window_corner(tile), stage);
  }
  BERTH_DEVICE void prepare(const Corner& tile, int stage) const {
    window_.normalize(thread_, kernel_.x.parts[own_.part], own_.channel, grid_.x, T::window_corner(tile), stage, stage);
  }

 private:
  const FusedConvForward& kernel_;
  const FusedGrid& grid_;
  const Thread& thread_;
  typename T::InputWindow window_;
  PartChannel own_;
};

template <class T>
BERTH_DEVICE int pixels_in_tile(const Frame& frame, const Corner& tile) {
  const auto least = [](int a, int b) { return a < b ? a : b; };
  if (T::kFolded) return least(T::kTileHeight * kTileWidth, frame.pixels - tile.top * kTileWidth);
  return least(T::kTileHeight, frame.height - tile.top) * least(kTileWidth, frame.width - tile.left);
}

template <class T, class Thread>
BERTH_DEVICE void fused_body(const FusedConvForward& kernel, const FusedGrid& grid, const FusedMemory& memory,
                             const Thread& thread) {
  using Product = ProductOf<T, Thread>;
  std::conditional_t<T::kStem, StemInput<T, Thread>, ForwardInput<T, Thread>> input(kernel, grid, thread);
  const int first_channel = thread.channel_block() * T::kBlockChannels;
  auto* pivots = static_cast<float*>(thread.shared(grid.pivots));
  Product product(thread, grid.depth);
  typename Product::Sums sums = {};
  int pixels = 0;

  const auto bias_of = [&](int run) {
    const int channel = first_channel + product.channel(run);
    const bool present = kernel.bias != nullptr && channel < kernel.shape.out_channels;
    return present ? load_floats<T::kRun>(kernel.bias + channel) : Lanes(0.0F);
  };
  const auto choose_pivots = [&] {
    if (product.tile_pixel(0) == 0) {
      BERTH_DEVICE_UNROLL for (int run = 0; run < T::kRuns; ++run) {
        const Lanes first = product.result(0, run) + bias_of(run);
        BERTH_DEVICE_UNROLL for (int i = 0; i < T::kRun; ++i) pivots[product.channel(run) + i] = first.lane[i];
      }
    }
    thread.barrier();
  };
  const auto store_run = [&](const Corner& tile, int run) {
    const int channel = first_channel + product.channel(run);
    if (channel >= kernel.shape.out_channels) return;
    const Lanes bias = bias_of(run);
    const Lanes pivot = kernel.has_statistics() ? load_floats<T::kRun>(pivots + product.channel(run)) : Lanes(0.0F);
    BERTH_DEVICE_UNROLL for (int row = 0; row < Product::kRows; ++row) {
      const int pixel = T::result_pixel(grid.y, tile, product.tile_pixel(row));
      if (pixel < 0) continue;
      const auto stored = Stored<T::kDtype>::from(product.result(row, run) + bias);
      store_values<T::kRun>(address_of(kernel.y, pixel, channel), stored);
      const Lanes distance = stored.lanes() - pivot;
      sums[0][run] = sums[0][run] + distance;
      sums[1][run] = sums[1][run] + distance * distance;
    }
  };

  input.fetch_weights();
  for_tiles<T>(
      thread, grid, [&](const Corner& tile, int stage) { input.fetch(tile, stage); },
      [&](const Corner& tile, int stage) { input.prepare(tile, stage); },
      [&](const Corner& tile, int stage) {
        product.multiply(stage, 0);
        if (pixels == 0 && kernel.has_statistics()) choose_pivots();
        pixels += pixels_in_tile<T>(grid.y, tile);
        BERTH_DEVICE_UNROLL for (int run = 0; run < T::kRuns; ++run) store_run(tile, run);
      });
  if (!kernel.has_statistics()) return;
  product.share(sums);
  finish_sums<T>(thread, grid, memory, pixels, BlockMoments{kernel.statistics, pivots, pixels}, kernel.statistics);
}

}  // namespace berth::kernels::cuda
